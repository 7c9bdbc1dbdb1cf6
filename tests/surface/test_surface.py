"""Nothing that users rely on disappears. The files in stored/ stand for theirs, so never edit one."""

from pathlib import Path

from antiphon.compat.deploy.resolve import resolve
from antiphon.server.stores.voices import SavedVoices
from tests.surface.listing import current, recorded

STORED = Path(__file__).with_name("stored")


def test_no_public_name_has_gone():
    now, before = current(), recorded()
    assert {"routes", "metrics", "antiphon serve", "from antiphon import"} <= before.keys()
    assert not before.keys() - now.keys()
    assert not {title: gone for title, names in before.items() if (gone := names - now[title])}


def test_the_guide_describes_every_name_for_plug_ins():
    guide = (Path(__file__).parents[2] / "docs/adding-a-model.md").read_text()
    assert not [name for name in current()["from antiphon.plugin import"] if f"`{name}`" not in guide]


def test_a_saved_voice_opens():
    voices = SavedVoices(str(STORED))
    assert voices.described() == [{"name": "Zoë", "consent": "yes", "created_at": 1, "file_size": 52}]
    assert voices.sample("ZOË").samples.tolist() == [0, 0.5, -0.25, 1]


def test_a_deploy_file_opens():
    settings = resolve({"model": "any", "device": "cpu", "deploy_config": str(STORED / "deploy.yaml")})
    expected = {"async_chunk": False, "max_num_seqs": 6, "talker_max_num_seqs": 3, "max_model_len": 2048}
    assert expected.items() <= settings.items()
    assert settings["default_sampling_params"] == {0: {"temperature": 0.4}, 1: {"top_k": 50}}
