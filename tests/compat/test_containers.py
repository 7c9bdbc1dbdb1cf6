"""The image's entry point, the documented commands and the KubeRay example, as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import yaml

from antiphon.protocol.config import VOICES_DIR

ROOT = Path(__file__).parents[2]
VOICES = Path(VOICES_DIR.replace("~", "/home/antiphon"))


def instruction(name):
    return json.loads(re.search(f"^{name} (.+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])


def test_the_image_does_not_start_without_a_key(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"

    def complaint(*flags, **variables):
        command = [*instruction("ENTRYPOINT"), tmp_path, "--host", "127.0.0.1", "--port", "0", *flags]
        command += ["--ssl-keyfile", "any"]  # Refused just after the keys have been read
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True).stderr

    assert "empty" in complaint()
    assert "TLS" in complaint(VLLM_API_KEY="secret") and "TLS" in complaint("--api-key", "secret")


def test_the_documented_commands_keep_voices_and_pass_a_key():
    text = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    commands = re.findall("^docker run .+", text.replace("\\\n", ""), re.MULTILINE)
    assert commands and any(map(VOICES.is_relative_to, instruction("VOLUME")))
    for words in map(shlex.split, commands):
        mounts = [word.partition(":")[2] for flag, word in pairwise(words) if flag == "-v"]
        assert sorted(mounts) == sorted(instruction("VOLUME")) and "VLLM_API_KEY" in words


def test_the_kuberay_example_is_closed_and_keeps_voices():
    objects = [*yaml.safe_load_all((ROOT / "examples/kuberay/qwen3-omni.yaml").read_text())]
    kinds = {each["kind"]: each.get("spec") for each in objects}
    cluster, ours = kinds["RayCluster"], {"matchLabels": {"ray.io/cluster": "antiphon"}}
    assert cluster["authOptions"] == {"mode": "token"} and cluster["rayVersion"]  # KubeRay needs both.
    policies = [each["spec"] for each in objects if each["kind"] == "NetworkPolicy"]
    assert any(policy["podSelector"] == ours for policy in policies)
    for rule in (rule for policy in policies for rule in policy["ingress"]):
        assert rule.get("from") == [{"podSelector": ours}] or rule["ports"] == [{"port": 8000}]
    pod = cluster["workerGroupSpecs"][0]["template"]["spec"]
    [api] = pod["containers"]
    [mount] = (each for each in api["volumeMounts"] if VOICES.is_relative_to(each["mountPath"]))
    assert any(each["name"] == mount["name"] and "persistentVolumeClaim" in each for each in pod["volumes"])
    assert "VLLM_API_KEY" in [each["name"] for each in api["env"]]
