"""Each way in which Python changes files. As a script, it does each in its folder and tells what it saw."""

import concurrent.futures
import fileinput
import glob
import gzip
import importlib
import inspect
import io
import json
import logging
import mmap
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

CASES = {}
LONG_AGO = 1_000_000_000


def case(function):
    CASES[function.__name__] = function
    return function


def furnish():
    """Fills the working folder with an earlier run's files."""
    os.makedirs("out/logs")
    os.mkdir("empty")
    for name in ("last.ckpt", "out/epoch1.ckpt", "out/epoch2.ckpt", "out/logs/log.txt"):
        Path(name).write_text(f"the earlier {name}")
        os.utime(name, (LONG_AGO, LONG_AGO))
    os.chmod("last.ckpt", 0o640)
    Path("settings.py").write_text("RATE = 1")
    os.symlink("out/epoch2.ckpt", "best")
    os.symlink(os.path.abspath("out"), "outputs")
    os.symlink("missing", "dangling")
    database = sqlite3.connect("runs.db")
    database.executescript("create table runs (loss); insert into runs values (1)")
    database.close()


def seen():
    """The working folder, as the script sees it."""
    found = {}
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in folders + files):
            is_compared = path.is_file() and path.suffix not in (".db", ".gz", ".tar", ".zip")
            content = path.read_bytes().hex() if is_compared else None
            found[str(path)] = [content, path.is_symlink(), path.exists(), oct(path.lstat().st_mode)]
    return found


def error_of(function, *args):
    try:
        function(*args)
    except OSError as error:
        return repr(error), error.filename, error.filename2


@case
def overwrite():
    with open("last.ckpt", "w") as file:
        file.write("new")
    return file.name


@case
def append():
    with open("out/logs/log.txt", mode="a") as file:
        return file.write("more"), file.tell()


@case
def update_in_place():
    with open("last.ckpt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        file.write(b"THE")
        mapped[-4:] = b"CKPT"


@case
def truncate():
    os.truncate("last.ckpt", 3)
    os.close(os.open("out/epoch1.ckpt", os.O_WRONLY | os.O_TRUNC))


@case
def create():
    Path("new.ckpt").write_bytes(b"new")
    with io.FileIO("out/raw", "w") as raw, open("out/own", "x", opener=os.open) as own:
        raw.write(b"raw")
        return isinstance(own.buffer.raw, io.FileIO), error_of(open, "last.ckpt", "x"), error_of(open, "no/file", "w")


@case
def make_folders():
    os.makedirs("out/logs", exist_ok=True)
    Path("runs/1/checkpoints").mkdir(parents=True, mode=0o700)
    return error_of(os.mkdir, "out/"), error_of(os.mkdir, "last.ckpt/a"), error_of(os.mkdir, "dangling")


@case
def remove():
    os.remove("last.ckpt")
    Path("best").unlink()
    os.rmdir("empty")
    failing = [(os.remove, "last.ckpt"), (open, "last.ckpt", "r+"), (os.rmdir, "out"), (os.listdir, "empty")]
    return [error_of(*call) for call in failing], os.access("last.ckpt", os.R_OK)


@case
def clear_the_output_folder():
    shutil.rmtree("out")
    was_gone = not os.path.exists("out/epoch1.ckpt")
    os.makedirs("out/logs")
    with open("out/logs/log.txt", "a") as file:
        file.write("new")
    return was_gone, glob.glob("out/*.ckpt"), list(map(str, Path("out").rglob("*.txt")))


@case
def rotate_checkpoints():
    for epoch in (3, 4, 5):
        Path("out/draft").write_text(str(epoch))
        os.replace("out/draft", f"out/epoch{epoch}.ckpt")
        os.remove(min(glob.glob("out/*.ckpt")))


@case
def rename_files():
    os.rename("last.ckpt", "out/epoch1.ckpt")
    Path("out/epoch1.ckpt").rename("old.ckpt")
    time = os.path.getmtime("old.ckpt")
    with open("old.ckpt", "a") as file:
        file.write("more")
    os.rename("best", "empty/best")
    return time, error_of(os.rename, "none", "other"), error_of(os.rename, "old.ckpt", "out")


@case
def rename_folders():
    Path("out/new").touch()
    os.rename("out", "backup")
    os.rename("backup/logs", "empty")
    os.mkdir("out")
    Path("backup/epoch1.ckpt").write_text("new")
    return error_of(os.rename, "out", "backup"), error_of(os.rename, "backup", "backup/inside")


@case
def remove_a_renamed_folder():
    shutil.move("out", "trash")
    shutil.rmtree("trash")


@case
def copy():
    shutil.copy2("out/epoch1.ckpt", "last.ckpt")
    shutil.copytree("out", "empty", dirs_exist_ok=True)
    shutil.copytree("empty", "copy")
    return os.path.getmtime("last.ckpt"), os.path.getmtime("copy/logs/log.txt")


@case
def move_to_and_from_the_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.rename("out", f"{folder}/out")
        os.rename("last.ckpt", f"{folder}/out/last.ckpt")
        Path(folder, "out/last.ckpt").write_text("new")
        os.replace(f"{folder}/out/epoch1.ckpt", "settings.py")
        shutil.move(f"{folder}/out", "back")


@case
def save_through_a_temporary_file():
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file, tempfile.TemporaryFile(dir="out") as unnamed:
        file.write(b"new")
        unnamed.write(b"new")
    os.replace(file.name, "last.ckpt")


@case
def write_through_symbolic_links():
    Path("best").write_text("through a file's link")
    Path("outputs/epoch1.ckpt").write_text("through a folder's link")
    Path("dangling").write_text("through a link to nothing")
    os.remove("outputs/logs/../logs/log.txt")


@case
def write_through_a_link_in_the_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(os.getcwd(), f"{folder}/project")
        Path(folder, "project/last.ckpt").write_text("new")


@case
def make_symbolic_links():
    os.symlink("epoch1.ckpt", "out/draft")
    os.replace("out/draft", "out/last")
    Path("out/last").write_text("new")
    os.symlink("loop", "loop")
    return os.readlink("out/last"), os.path.relpath(os.path.realpath("outputs/last")), error_of(open, "loop")


@case
def make_hard_links():
    os.link("last.ckpt", "copy.ckpt")
    os.link("out/epoch1.ckpt", "kept.ckpt")
    os.remove("last.ckpt")
    Path("copy.ckpt").write_text("new")
    with tempfile.TemporaryDirectory() as folder:
        os.link("settings.py", f"{folder}/link")
        Path(folder, "link").write_text("RATE = 2")


@case
def change_modes_and_times():
    os.chmod("last.ckpt", 0o600)
    os.chmod("out", 0o700)
    os.utime("best", (5, 5))
    os.chown("settings.py", os.getuid(), -1)
    Path("out/epoch1.ckpt").touch()
    with open("out/logs/log.txt") as file:
        os.fchmod(file.fileno(), 0o400)
        os.utime(file.fileno(), (7, 7))
    return [min(os.path.getmtime(path), LONG_AGO + 1) for path in ("best", "out/epoch1.ckpt", "out/logs/log.txt")]


@case
def use_a_folders_descriptor():
    folder = os.open("out", os.O_RDONLY)
    os.unlink("epoch1.ckpt", dir_fd=folder)
    os.mkdir("new", dir_fd=folder)
    os.close(os.open("new/file", os.O_CREAT | os.O_WRONLY, dir_fd=folder))
    os.rename("epoch2.ckpt", "new/moved", src_dir_fd=folder, dst_dir_fd=folder)
    os.fsync(folder)
    return sorted(os.listdir(folder)), sorted(name for _, _, names, _ in os.fwalk("out") for name in names)


@case
def change_the_working_folder():
    home = os.getcwd()
    os.chdir("outputs")
    os.remove("epoch1.ckpt")
    os.makedirs("2027/run")
    os.chdir("2027/run")
    Path("config.yaml").write_text("new")
    Path("../../../last.ckpt").write_text("new")
    return os.path.relpath(Path.cwd(), home), os.listdir()


@case
def use_bytes_for_paths():
    with open(b"out/caf\xc3\xa9", "wb") as file:
        file.write(b"new")
    os.remove(b"out/epoch1.ckpt")
    return repr([sorted(os.listdir(b"out")), sorted(each.path for each in os.scandir(b"out")), os.readlink(b"best")])


@case
def write_with_the_standard_library():
    logging.FileHandler("out/logs/log.txt", "w").close()
    with fileinput.input("last.ckpt", inplace=True) as lines:
        print(next(lines).upper())
    with gzip.open("out/data.gz", "wb") as file:
        file.write(b"new")
    with tarfile.open(shutil.make_archive("backup", "tar", "out")) as archive:
        archive.extractall("empty", **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    with zipfile.ZipFile(shutil.make_archive("backup", "zip", "out")) as archive:
        archive.extractall("out")


@case
def change_a_database():
    counts = []
    for name, is_uri in (("runs.db", False), ("file:runs.db?mode=rw", True), (":memory:", False), ("new.db", False)):
        database = sqlite3.connect(name, uri=is_uri)
        database.executescript("create table if not exists runs (loss); insert into runs values (2)")
        counts += database.execute("select count(*) from runs").fetchone()
        database.close()
    return counts


@case
def write_a_module_and_import_it():
    os.makedirs("made/package")
    Path("made/package/generated.py").write_text("def rate():\n    return 3\n")
    Path("settings.py").write_text("RATE = 20")
    sys.path[:0] = [os.getcwd(), os.path.abspath("made")]
    module = importlib.import_module("package.generated")
    return importlib.import_module("settings").RATE, inspect.getsource(module.rate), os.path.relpath(module.__file__)


@case
def share_changes_with_other_pythons():
    os.mkdir("run")
    Path("run/child.py").write_text("import os, shutil\nshutil.rmtree('../out')\nopen('result', 'w').write('new')")
    was_there = os.path.exists("out/logs/log.txt")
    subprocess.run([sys.executable, "child.py"], cwd="run", check=True)
    return was_there, os.path.exists("out/logs/log.txt")


def append_a_line(_number):
    os.makedirs("out/logs/ranks", exist_ok=True)
    with open("out/logs/log.txt", "a") as file:
        file.write("a line\n")


@case
def append_from_several_processes():
    with concurrent.futures.ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        list(pool.map(append_a_line, range(40)))


@case
def use_devices_and_pipes():
    Path(os.devnull).write_text("nothing")
    reader, writer = os.pipe()
    Path(f"/dev/fd/{writer}").write_text("piped")
    os.mkfifo("queue")
    return os.read(reader, 10).decode(), Path("queue").is_fifo()


@case
def pickle_the_functions():
    functions = [open, os.stat, os.listdir]
    return pickle.dumps(functions).hex(), pickle.loads(pickle.dumps(functions)) == functions


def main(cases, look):
    root, results = os.getcwd(), {}
    for name, function in cases.items():
        os.chdir(f"{root}/{name}")
        try:
            result = function()
        except Exception:
            logging.exception(name)
            result = "failed"
        os.chdir(f"{root}/{name}")
        results[name] = {"result": result, "files": look()}
    print(f"\nresults: {json.dumps(results)}", flush=True)


if __name__ == "__main__":
    main(CASES, seen)
