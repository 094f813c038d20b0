"""Random histories of a project folder. After each finished run, it must equal a fresh one."""

import os
import random
import re
import shutil
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.runtime import fake
from tests.runtime.pictures import encoded, lesion, read_rows, save
from trt_skin.cli.main import main
from trt_skin.record.journal import Journal

NAMES = ["0.png", "1.png", "1.jpg", "2.png", "3.png", "p/1.png", "q/1.png", "videos/1.png"]
POSIX = os.name == "posix"
SEEDS = range(int(os.environ.get("HISTORIES", 8)))


class Killed(BaseException):
    pass


@contextmanager
def killed_after(steps):
    """The process changes the disk so many times more, and may leave half a line."""
    left = iter(range(steps))

    def mortal(function, last_act=None):
        def call(*arguments, **options):
            if next(left, None) is None:
                if last_acts and last_acts.pop() and last_act:
                    last_act(*arguments)
                raise Killed
            return function(*arguments, **options)

        return call

    last_acts, append = [True], Journal.append
    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        torn = mortal(append, lambda journal, text: append(journal, text[: len(text) * 2 // 3]))
        patch.setattr(Journal, "append", torn)
        yield


class Project:
    """The working folder, which holds the inputs under `in`."""

    def __init__(self, seed, bundle, base):
        self.chance, self.bundle, self.base = random.Random(seed), bundle, base
        self.numbers = count()
        self.out = Path(self.chance.choice(["out", "in", "in/out"]))
        self.theirs = {}  # the user's files in the output folder: their content
        self.rows = {}  # by input: those that the folder must still have
        self.ever = set()  # every input that has been listed since the last overwrite
        self.settled = True  # no run has been killed since one finished
        self.shards = 1
        self.workers = iter([0, 2] if seed % 4 == 0 else [])  # processes take long to start
        (base / "project").mkdir()
        os.chdir(base / "project")
        save(Path("in/always.png"))
        for _ in range(4):
            self.add_or_change()

    def inputs(self):
        return [path for name in NAMES if (path := Path("in", name)).exists()]

    def picture(self):
        """Each has its own diagnosis and mask, and all have one size in bytes."""
        number = next(self.numbers)
        pixels = lesion(number % 256, 64, 48)
        pixels[: 1 + number % 7, : 1 + number % 11] = (0, 50, 0)
        return encoded(pixels, "BMP")

    def add_or_change(self):
        path = Path("in", self.chance.choice(NAMES))
        before = path.stat() if path.exists() else None
        save(path, self.picture() if self.chance.random() < 0.9 else b"damaged")
        if before and self.chance.random() < 0.5 and POSIX:  # Windows has no time of change
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def remove(self):
        for path in self.chance.sample(self.inputs(), min(1, len(self.inputs()))):
            path.unlink()

    def rename(self):
        if inputs := self.inputs():
            target = Path("in", self.chance.choice(NAMES))
            target.parent.mkdir(exist_ok=True)
            self.chance.choice(inputs).replace(target)

    def link(self):
        if POSIX:
            path = Path("in", self.chance.choice(NAMES))
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(save(self.base / f"store/{next(self.numbers)}.png", self.picture()))

    def move_project(self):
        if self.out.is_absolute():  # it would not come along
            return
        old, new = Path.cwd(), self.base / f"project {next(self.numbers)}"
        os.chdir(self.base)
        if self.chance.random() < 0.5:
            old.rename(new)
        else:
            copy = self.chance.choice([shutil.copy, shutil.copy2 if POSIX else shutil.copy])
            shutil.copytree(old, new, symlinks=True, copy_function=copy)
        if self.chance.random() < 0.5:  # other pictures take the old place
            for name in ("always.png", *NAMES):
                if (new / "in" / name).exists():
                    (old / "in" / name).unlink(missing_ok=True)
                    save(old / "in" / name, self.picture())
        os.chdir(new)
        self.finish()

    def move_output(self):
        if self.out != Path("in") and self.out.exists():
            new = self.base / f"far/away {next(self.numbers)}"
            new.parent.mkdir(exist_ok=True)
            self.out = self.out.rename(new)
            self.finish()

    def plant(self):
        stem = os.path.splitext(self.chance.choice(NAMES))[0]
        name = f"masks/{stem}_segmentation.png" if self.settled else "masks/notes.txt"
        if not (self.out / name).exists() and not self.is_recorded(name):
            self.theirs[name] = save(self.out / name, self.picture()).read_bytes()

    def correct(self):
        masks = [row["mask"] for row in self.rows.values() if row["mask"]]
        if self.settled and masks and (self.out / (name := self.chance.choice(masks))).exists():
            self.theirs[name] = save(self.out / name, self.picture()).read_bytes()

    def lose_mask(self):
        masks = [row["mask"] for row in self.rows.values() if row["mask"]]
        if masks and (name := self.chance.choice(masks)) not in self.theirs:
            (self.out / name).unlink(missing_ok=True)

    def is_recorded(self, name):
        return any(name.encode() in path.read_bytes() for path in self.out.glob("journal*"))

    def infer(self, source, *arguments):
        words = [
            "infer",
            "--model",
            self.bundle.folder,
            source,
            "--jsonl",
            "--features",
            *arguments,
        ]
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)

    def source(self):
        if POSIX and not Path("alias").exists():
            Path("alias").symlink_to("in")
        return self.chance.choice(["in", "in", Path("in").absolute(), *["alias"] * POSIX])

    def kill(self):
        mode = self.chance.choice(["--resume", "--resume", "--overwrite"])
        shard = f"{self.chance.randrange(self.shards)}/{self.shards}"
        with killed_after(self.chance.randrange(14)):
            self.infer(self.source(), "-o", self.out, mode, "--shard", shard, "--workers", 0)
        self.settled = False
        listed = {path.as_posix()[3:] for path in Path("in").rglob("*")}
        self.ever |= listed
        self.rows = {k: r for k, r in self.rows.items() if mode == "--resume" and k not in listed}

    def finish(self, mode="--resume"):
        source = self.source()
        if self.chance.random() < 0.3:
            self.shards = self.chance.randint(1, 3)
        workers = next(self.workers, 0)
        for shard in self.chance.sample(range(self.shards), self.shards):
            arguments = (mode, "--shard", f"{shard}/{self.shards}", "--workers", workers)
            while (result := self.infer(source, "-o", self.out, *arguments)).exit_code == 2:
                named = re.search(r"Error: (.*?)( \(and \d+ more\))? is in the way", result.stderr)
                assert named, result.stderr
                name = Path(named[1]).relative_to(self.out).as_posix()
                assert Path(named[1]).read_bytes() == self.theirs.pop(name)
                Path(named[1]).unlink()
                if self.out.parts[0] == "in":  # that may have been an input, so all begin again
                    self.rows, self.ever = {}, self.ever | {Path(named[1]).as_posix()[3:]}
                    return self.finish(mode)
        if mode == "--overwrite":
            self.rows, self.ever = {}, set()
        self.settled = True
        return self.compare(source)

    def overwrite(self):
        self.finish("--overwrite")

    def compare(self, source):
        fresh = self.base / f"fresh {next(self.numbers)}"
        self.infer(source, "-o", fresh, "--workers", 0)
        expected, rows = by_input(read_rows(fresh)), by_input(read_rows(self.out))
        assert [name for name in rows if name in expected] == list(expected)
        for name, row in expected.items():
            assert rows[name] | {"mask": ""} == row | {"mask": ""}
            if row["mask"] and (mask := rows[name]["mask"]) not in self.theirs:
                assert (self.out / mask).read_bytes() == (fresh / row["mask"]).read_bytes()
        for name in self.rows.keys() - expected.keys():
            assert rows[name] == self.rows[name]
        self.ever |= expected.keys()
        assert rows.keys() <= self.ever
        masks = [row["mask"] for row in rows.values() if row["mask"]]
        assert len(masks) == len(set(masks))
        files = (path for path in self.out.glob("masks/**/*") if path.is_file())
        assert {path.relative_to(self.out).as_posix() for path in files} <= {*masks, *self.theirs}
        assert len((self.out / "results.jsonl").read_bytes().splitlines()) == len(rows)
        self.rows = rows

    def check_theirs(self):
        assert {name: (self.out / name).read_bytes() for name in self.theirs} == self.theirs


def by_input(rows):
    """By the path under `in`, of which none may have two rows."""
    names = [re.split(r"\b(?:in|alias)/", Path(r["source"]).as_posix())[-1] for r in rows]
    assert len(set(names)) == len(names)
    return dict(zip(names, rows, strict=True))


WEIGHTS = {
    **{"add_or_change": 6, "remove": 2, "rename": 2, "link": 1, "move_project": 1},
    **{"move_output": 1, "plant": 2, "correct": 2, "lose_mask": 1},
    **{"kill": 3, "finish": 4, "overwrite": 1},
}


@pytest.mark.parametrize("seed", SEEDS)
def test_any_history_ends_as_a_fresh_run_would(seed, fake_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("trt_skin.model.open_backend", fake.open_backend)
    if seed % 2 and POSIX:  # so that stamps are trusted, as those of older files are
        monkeypatch.setattr("trt_skin.outputs.identity._COARSEST_CLOCK", 0)
    monkeypatch.chdir(tmp_path)
    project = Project(seed, fake_bundle, tmp_path)
    for event in [*project.chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=25), "finish"]:
        print(event)
        getattr(project, event)()
        project.check_theirs()
