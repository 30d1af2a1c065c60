"""Model names as users paste them: Hub ids, URLs, tags and revisions."""

import pytest

from forecheck import Engine, ModelError
from forecheck.checkpoints.gguf_choice import matching
from forecheck.checkpoints.model_names import hub_name
from support.gguf_files import write_gguf

# Laid out as the two largest publishers of GGUF files lay out theirs.
FILES = [
    "README.md",
    "config.json",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "mtp-Owl-8B-Q4_K_M.gguf",
    "BF16/Owl-8B-BF16-00002-of-00002.gguf",
    "BF16/Owl-8B-BF16-00001-of-00002.gguf",
    "Owl-8B-IQ4_XS.gguf",
    "Owl-8B-Q6_K_L.gguf",
    "Owl-8B-Q6_K.gguf",
    "Owl-8B-UD-Q4_K_M.gguf",
    "Owl-8B-Q4_K_M.gguf",
    "Owl-8B-UD-Q4_K_XL.gguf",
    "owl-8b.q8_0.gguf",
]


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        ("a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("HF.CO/a/b:latest", "a/b"),
        ("https://huggingface.co/a/b", "a/b"),
        ("https://www.huggingface.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b?local-app=llama.cpp#readme", "a/b"),
        ("huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/v2/Q8_0", "a/b@v2:Q8_0/"),
        ("https://huggingface.co/a/b/blob/main/c/d%20e.gguf", "a/b:c/d e.gguf"),
        ("https://huggingface.co/a/b/resolve/refs%2Fpr%2F3/c.gguf?download=true", "a/b@refs/pr/3:c.gguf"),
        ("https://huggingface.co/a/b?show_file_info=c.gguf", "a/b:c.gguf"),
        ("https://huggingface.co/a/b/blob/v2/model.safetensors", "a/b@v2"),
        ("hf://a/b/c.gguf", "a/b:c.gguf"),
        ("a/b@v2:Q8_0", "a/b@v2:Q8_0"),
        ("a/b:Q8_0@v2", "a/b@v2:Q8_0"),
        ("a/b:c.gguf@refs/pr/3", "a/b@refs/pr/3:c.gguf"),
        ("a/b:c@d.gguf", "a/b:c@d.gguf"),
        ("gpt2@main", "gpt2"),
    ],
)
def test_what_a_name_means(pasted, meant):
    assert str(hub_name(pasted)) == meant


@pytest.mark.parametrize("address", ["https://example.com/a/b.gguf", "https://huggingface.co/datasets/a/b", "hf.co/"])
def test_other_addresses_are_refused(address):
    with pytest.raises(ModelError, match="not the address of a model"):
        Engine(address)


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        (None, "Owl-8B-Q4_K_M.gguf"),
        ("q4_k_m", "Owl-8B-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Owl-8B-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "Owl-8B-UD-Q4_K_XL.gguf"),
        ("Q6_K", "Owl-8B-Q6_K.gguf"),
        ("Q8_0", "owl-8b.q8_0.gguf"),
        ("bf16", "BF16/Owl-8B-BF16-00001-of-00002.gguf"),
        ("BF16/", "BF16/Owl-8B-BF16-00001-of-00002.gguf"),
        ("OWL-8B-Q6_K.GGUF", "Owl-8B-Q6_K.gguf"),
        ("F16", None),
        ("Q4_XS", None),
    ],
)
def test_which_file_a_tag_takes(choice, file):
    assert next(iter(matching(FILES, choice)), None) == file


@pytest.fixture
def tagged_hub(hub, tmp_path):
    """A repository whose GGUF files each have a different type, so that the load line shows which was read."""
    types = {"Owl-Q4_0.gguf": "bf16", "Owl-Q8_0.gguf": "f32", "Owl-F16.gguf": "f16"}
    hub.files = {
        name: write_gguf(tmp_path / "model", tmp_path / name, kind).read_bytes() for name, kind in types.items()
    }
    hub.files["config.json"] = b'{"model_type": "llama"}'
    return hub


def test_a_tag_is_fetched_once_under_any_spelling(tagged_hub):
    assert "owner/open:Owl-F16.gguf: f16 weights" in tagged_hub.generate("hf.co/owner/open:f16").stderr
    assert tagged_hub.fetched == {"Owl-F16.gguf"}
    tagged_hub.requests = 0
    for name in ["OWNER/Open:F16", " https://huggingface.co/owner/open/blob/main/owl-f16.gguf "]:
        assert "owner/open:Owl-F16.gguf: f16 weights" in tagged_hub.generate(name).stderr
    assert tagged_hub.requests == 0


def test_no_tag_takes_the_default_or_what_is_cached(tagged_hub):
    assert "owner/open-GGUF:Owl-Q4_0.gguf:" in tagged_hub.generate("owner/open-GGUF").stderr
    tagged_hub.requests = 0
    assert "owner/open-GGUF:Owl-Q4_0.gguf:" in tagged_hub.generate("owner/open-GGUF").stderr
    assert tagged_hub.requests == 0
    tagged_hub.generate("owner/open:F16")
    for offline in "01":
        assert "owner/open:Owl-F16.gguf:" in tagged_hub.generate("owner/open", HF_HUB_OFFLINE=offline).stderr


def test_safetensors_come_before_a_cached_gguf_file(tagged_hub):
    tagged_hub.files |= tagged_hub.model
    assert tagged_hub.generate("owner/open:F16").returncode == 0
    assert "owner/open: q8_0 weights" in tagged_hub.generate("owner/open").stderr


def test_a_revision_is_kept_apart_from_main(tagged_hub):
    tagged_hub.branches = {"old": {"Owl-Q8_0.gguf": tagged_hub.files["Owl-F16.gguf"]}, "refs/pr/1": tagged_hub.model}
    for offline in "01":
        assert (
            "open@old:Owl-Q8_0.gguf: f16" in tagged_hub.generate("owner/open:Q8_0@old", HF_HUB_OFFLINE=offline).stderr
        )
        assert "open@refs/pr/1: q8_0" in tagged_hub.generate("owner/open@refs/pr/1", HF_HUB_OFFLINE=offline).stderr
    assert "open:Owl-Q8_0.gguf: f32" in tagged_hub.generate("owner/open:Q8_0").stderr


def test_a_mirror_that_lists_nothing_needs_the_whole_name(tagged_hub):
    tagged_hub.is_mirror = True
    assert "write a file's whole name" in tagged_hub.generate("owner/open:F16").stderr
    assert tagged_hub.generate("owner/open:Owl-F16.gguf").returncode == 0
