"""The folder that a command writes into. It gets all of the command's files or none, and loses
none of the user's."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import ArgumentError, Error
from .files import copy_access, is_among, writing
from .manifest import MANIFEST, is_unchanged, read_manifest, stamp_of, write_manifest

_LOCK = ".npusim.lock"
_STAGE = ".npusim.tmp"
_LOCK_SECONDS = 1  # the workers of a killed sweep hold the lock a moment longer
RESERVED = (MANIFEST, _LOCK, _STAGE)


@dataclass(frozen=True)
class Folder:
    """Within `with folder.claimed()`, write each of `names` into `stage`, and then `commit`."""

    path: Path
    names: Collection[str]
    inputs: Collection[Path]
    # Of the files that the manifest does not list, those that are known to be ours by content.
    recognise: Callable[[Sequence[Path]], Collection[Path]] = lambda unlisted: ()

    @property
    def stage(self) -> Path:
        return self.path / _STAGE / "new"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuse at once if the files could not be written, and keep other commands out."""
        with ExitStack() as stack:
            with writing(self.path):
                self._make(stack)
                self._lock(stack)
                self._require_replaceable()
                shutil.rmtree(self.path / _STAGE, ignore_errors=True)  # a killed command's
                (self.path / _STAGE).mkdir(0o700)
                stack.callback(shutil.rmtree, self.path / _STAGE, ignore_errors=True)
                self.stage.mkdir()
            try:
                yield
            except Error as error:  # the user knows a staged file by the name that it was to get
                error.args = (str(error).replace(f"{self.stage}{os.sep}", f"{self.path}{os.sep}"),)
                raise

    def ours(self, wanted: Callable[[str], bool]) -> list[str]:
        """The files with a `wanted` name that npusim wrote, and that nobody has changed since."""
        stamps = read_manifest(self.path)
        with writing(self.path):
            paths = [self.path / name for name in sorted(os.listdir(self.path)) if wanted(name)]
            files = [path for path in paths if path.is_file() and not path.is_symlink()]
            listed = [f for f in files if f.name in stamps and is_unchanged(f, stamps[f.name])]
            recognised = self.recognise([file for file in files if file.name not in stamps])
        return [file.name for file in (*listed, *recognised)]

    def commit(self, stale: Collection[str] = ()) -> None:
        """Put the staged files in place, and remove those named in `stale`, which must be ours."""
        with writing(self.path):
            self._require_replaceable()  # the run may have been long
            stamps = {
                name: stamp
                for name, stamp in read_manifest(self.path).items()
                if name not in stale and os.path.lexists(self.path / name)
            }
            stamps |= {name: stamp_of(self.stage / name) for name in self.names}
            write_manifest(self.stage, stamps)
            new = list(dict.fromkeys((MANIFEST, *self.names)))
            replaced = [name for name in reversed(new) if (self.path / name).exists()]
            for name in replaced:
                copy_access(self.path / name, self.stage / name)
            # The old files all leave before a new one comes, so not even a kill leaves a mix.
            moves = [(self.path / name, self.stage.parent / name) for name in (*stale, *replaced)]
            _move_all(moves + [(self.stage / name, self.path / name) for name in new])

    def _make(self, stack: ExitStack) -> None:
        """A command that fails leaves no empty folder behind."""
        if self.path.exists() and not self.path.is_dir():
            raise ArgumentError(f"cannot write into {self.path}: it is a file, not a folder")
        for folder in (*reversed(self.path.parents), self.path):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                stack.callback(_if_possible, folder.rmdir)

    def _lock(self, stack: ExitStack) -> None:
        from filelock import FileLock, Timeout  # slow to import

        try:
            stack.enter_context(FileLock(self.path / _LOCK, timeout=_LOCK_SECONDS))
        except Timeout:
            raise ArgumentError(
                f"another npusim is writing into {self.path}; wait for it, or choose another --out"
            ) from None
        stack.callback(_if_possible, (self.path / _LOCK).unlink)

    def _require_replaceable(self) -> None:
        manifest = self.path / MANIFEST
        ours = self.ours(self.names.__contains__) + [MANIFEST] * manifest.is_file()
        for name in (*self.names, MANIFEST):
            path = self.path / name
            if is_among(path, self.inputs):
                raise ArgumentError(
                    f"the output {path} would replace an input; choose another --out"
                )
            if name not in ours and os.path.lexists(path):
                raise ArgumentError(
                    f"{path} would be replaced, but npusim did not write it, or it has changed "
                    "since; move it away, or choose another --out"
                )


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """On an error or Ctrl-C, those that were made are undone."""
    try:
        for source, target in moves:
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                os.replace(target, source)
        raise


def _if_possible(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
