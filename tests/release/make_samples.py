"""Has a release write tests/saved/<its version>/, which the tests here then hold later code to.

From the repository's root, with both hosts, pandas and scikit-learn installed:

    release=$(mktemp -d)
    git archive <the release's commit> ebmppl | tar -x -C "$release"
    PYTHONPATH="$release:." python -P -m tests.release.make_samples [host ...]

A sample that is there already is left alone, so after adding a case, run this again.
"""

import importlib
import importlib.metadata
import pickle
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import ebmppl
from tests.release import files, pickles, signatures
from tests.release.common import HOSTS, SAVED, read_record, write_record

LIBRARIES = ("jax", "numpy", "numpyro", "pyro-ppl", "scikit-learn", "torch")


def save_params(ppl, name, folder):
    learn, use = files.PARAMS[name]
    ppl.ebm.save(folder / f"{name}.safetensors", learn(ppl.ebm))
    return use(ppl.ebm, ppl.ebm.load(folder / f"{name}.safetensors"))


def save_checkpoint(ppl, name, folder):
    with tempfile.TemporaryDirectory() as run:
        files.stop_midway(ppl.ebm, name, run)
        shutil.copyfile(Path(run) / "checkpoint.safetensors", folder / f"{name}.safetensors")
        return files.resume(ppl.ebm, name, run)


def save_pickle(ppl, name, folder):
    case = pickles.CASES[name]
    content = pickle.dumps(case.make(ppl), protocol=4)
    thing = pickle.loads(content)
    record = {part: pickles.outcome(getattr(case, part), ppl, thing) for part in ("use", "draw")}
    (folder / f"{name}.pickle").write_bytes(content)
    return record


def save_all(save, names, driver, folder):
    """Returns the cases that the release can't do. What it got from the others is recorded."""
    folder.mkdir(parents=True, exist_ok=True)
    file, failed = folder.with_suffix(".json"), []
    record = read_record(file)
    for name in names:
        if name not in record:
            print(folder.parent.name, folder.name, name, flush=True)
            try:
                record[name] = save(driver(), name, folder)
            except Exception:
                traceback.print_exc(limit=-3)
                failed.append(f"{folder.parent.name}/{folder.name}/{name}")
            write_record(file, record)
    return failed


def main(hosts):
    if Path(ebmppl.__file__).resolve().parents[1] == SAVED.resolve().parents[1]:
        sys.exit(f"This ebmppl is the working copy, and no release.\n\n{__doc__}")
    root, failed = SAVED / ebmppl.__version__, []
    if not (root / "signatures.json").exists():
        root.mkdir(exist_ok=True)
        write_record(root / "signatures.json", signatures.describe_all())
        write_record(root / "libraries.json", {x: importlib.metadata.version(x) for x in LIBRARIES})
    for host in hosts:
        driver = importlib.import_module(f"tests.{host}_driver").Driver
        failed += save_all(save_params, files.PARAMS, driver, root / host / "params")
        failed += save_all(save_checkpoint, files.RUNS, driver, root / host / "checkpoints")
        failed += save_all(save_pickle, pickles.CASES, driver, root / host / "pickles")
    if failed:
        sys.exit(f"The release could not save and use: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or HOSTS)
