"""A server whose thinker is split between two processes."""

import psutil
import pytest

from tests.server.served import start, wait_until
from tests.server.test_cli import is_gone, worker_of
from tests.server.test_qwen3_omni import FLOAT32, at_once, golden  # noqa: F401


@pytest.fixture(scope="module")
def split(golden, tmp_path_factory):  # noqa: F811
    model, flags = golden.folder.parent / "tiny", (*FLOAT32, "--tensor-parallel-size", 2)
    with start(tmp_path_factory.mktemp("split"), model, *flags) as served:
        yield served


def ranks_of(served):
    [follower] = (worker := worker_of(served.process)).children()
    return worker, follower


@pytest.mark.slow
def test_every_golden_holds_in_one_batch(split, golden):  # noqa: F811
    responses = at_once(split, list(map(golden.body, golden.cases)))
    for name, response in zip(golden.cases, responses, strict=True):
        golden.assert_answered(name, response)
    sockets = [each for rank in ranks_of(split) for each in rank.net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert split.new_output() == ""


@pytest.mark.slow
def test_a_killed_rank_0_takes_its_follower_along_and_both_are_replaced(split, golden):  # noqa: F811
    (worker, follower), server = ranks_of(split), psutil.Process(split.process.pid)
    server.suspend()  # Or it would kill the worker's whole group.
    try:
        follower.suspend()  # Like one in a long step, it cannot see its pipe close.
        worker.kill()
        wait_until(lambda: is_gone(follower))
    finally:
        server.resume()
    for status in (503, 200):
        wait_until(lambda status=status: split.http.get("/health").status_code == status)
    golden.assert_answered("one_token", split.chat(**golden.body("one_token")))


@pytest.mark.slow
def test_a_killed_follower_ends_rank_0(split):
    worker, follower = ranks_of(split)
    follower.kill()
    wait_until(lambda: is_gone(worker) and split.http.get("/health").status_code == 503)
    assert "rank 1 ended with code -9" in split.new_output()


@pytest.mark.slow
def test_on_ray_with_the_talker_elsewhere(golden, tmp_path):  # noqa: F811
    (path := tmp_path / "two.yaml").write_text(
        "stages:\n- {stage_id: 0, devices: '0,1', tensor_parallel_size: 2}\n- {stage_id: 1, devices: '1'}"
    )
    flags = *FLOAT32, "--deploy-config", path, "--distributed-executor-backend", "ray"
    with start(tmp_path, golden.folder.parent / "tiny", *flags) as served:
        members = psutil.Process(served.process.pid).children(recursive=True)
        [follower] = (each for each in members if "antiphon.nn.parallel" in each.cmdline())
        golden.assert_answered("mixed", served.chat(**golden.body("mixed")))
    wait_until(lambda: is_gone(follower))
