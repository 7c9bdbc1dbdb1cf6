"""A repository on the Hugging Face hub, held at one commit, so that a push cannot mix two revisions."""

import logging
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name

from antiphon.protocol.errors import LoadError

logger = logging.getLogger(__name__)

MAIN = "main"
_COMPLETE = "antiphon"  # Our own refs in the hub's cache. Its own move before a download, and ours after.
_READ = (".json", ".txt", ".jinja", ".model", ".safetensors", ".onnx", ".pt", ".yaml", ".wav")
_SHARD = re.compile(r"-\d+-of-(\d+)(?=\.safetensors$)")


def _holdings(snapshot: Path) -> set[str]:
    """The files that loading might read. Shards count as one file, and only if all are there."""
    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.suffix in _READ]
    joined = [_SHARD.sub("", name) for name in names]
    return {
        whole
        for name, whole in zip(names, joined, strict=True)
        if not name.endswith(".index.json")
        and (not (shard := _SHARD.search(name)) or joined.count(whole) >= int(shard[1]))
    }


class Repository:
    def __init__(self, name: str, revision: str = MAIN) -> None:
        self.name, self.revision = name, revision
        self.commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else ""  # Found on first use
        self._is_latest = False

    @property
    def _cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model"))

    @property
    def snapshot(self) -> Path:
        with self._asking() as commit:
            return self._cache / "snapshots" / commit

    def file(self, name: str) -> Path:
        with self._asking() as commit:
            return Path(hf_hub_download(self.name, name, revision=commit))

    def files(self, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
        with self._asking() as commit:
            folder = snapshot_download(
                self.name, revision=commit, allow_patterns=[*wanted], ignore_patterns=[*unwanted]
            )
        return Path(folder)

    def mark(self, has_weights: bool) -> None:
        """After a download has ended, for a later start without the hub."""
        refs = [self.revision] * self._is_latest + [f"{_COMPLETE}/{self.revision}"] * has_weights
        for ref in refs if self.revision != self.commit else ():
            path, draft = self._cache / "refs" / ref, self._cache / f".{secrets.token_hex(4)}"
            with suppress(OSError):  # The cache may be read-only.
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(self.commit)
                draft.replace(path)

    @contextmanager
    def _asking(self) -> Iterator[str]:
        try:
            self.commit = self.commit or self._resolve()
            yield self.commit
        except GatedRepoError as error:
            raise LoadError(
                f"{self.name} is gated: accept its licence at {constants.ENDPOINT}/{self.name}, "
                "and set HF_TOKEN to a token of that account."
            ) from error
        except RepositoryNotFoundError as error:
            raise LoadError(
                f"{self.name} is neither a folder nor a model that Hugging Face lets us download; "
                "a private one needs HF_TOKEN."
            ) from error
        except RevisionNotFoundError as error:
            raise LoadError(f"{self.name} has no branch, tag or commit {self.revision}.") from error

    def _resolve(self) -> str:
        try:
            info = HfApi().model_info(
                self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT, expand=["sha"]
            )
        except RevisionNotFoundError:
            raise
        except Exception as error:  # Each version of the client has its own errors for a hub that is away.
            if not (commit := self._last_complete()):
                raise
            if not constants.HF_HUB_OFFLINE:
                message = "The hub did not give %s (%s), so its copy of commit %.12s is used."
                logger.warning(message, self.name, type(error).__name__, commit)
            return commit
        self._is_latest = True
        return str(info.sha)

    def _last_complete(self) -> str | None:
        """Other programs share the cache: what they fetched is taken only if it lacks nothing that we had."""
        folder, snapshots = self._cache / "refs", self._cache / "snapshots"
        paths = filter(Path.is_file, folder.rglob("*"))
        refs = {path.relative_to(folder).as_posix(): path.read_text().strip() for path in paths}
        commits = [refs.get(f"{_COMPLETE}/{self.revision}"), refs.get(self.revision)]
        if self.revision == MAIN and commits[1] and not commits[0]:  # Where it may have pointed before
            by_age = sorted(snapshots.glob("*"), key=lambda path: path.stat().st_mtime)
            commits[:1] = [path.name for path in by_age if path.name not in refs.values()]
        found = [snapshots / commit for commit in commits if commit and (snapshots / commit).is_dir()]
        if not found:
            return None
        return reduce(lambda old, new: new if _holdings(new) >= _holdings(old) else old, found).name


_opened: dict[str, Repository] = {}


def repository(name: str) -> Repository:
    return _opened.setdefault(name, Repository(name))


def begin(revisions: Mapping[str, str], commits: Mapping[str, str]) -> None:
    """Before a model is loaded: the revisions that were asked for, and what another worker found."""
    _opened.clear()
    _opened.update({name: Repository(name, revision) for name, revision in revisions.items()})
    for name, commit in commits.items():
        repository(name).commit = commit


def commits() -> dict[str, str]:
    return {name: each.commit for name, each in _opened.items() if each.commit}
