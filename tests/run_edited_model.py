"""Run in a checkout with an edited model.py: train, sample, convert and export, as a user does.

python tests/run_edited_model.py TRAIN_FLAGS... prints its results as a last line of JSON.
"""

import contextlib
import io
import json
import runpy
import sys

from conftest import decode_without_cache

from nanogqa.commands import export
from nanogqa.formats.sources import build_model, load_checkpoint

PROMPT = "Ann sees Bob"
REQUESTS = {
    "single": ["--num_samples=1", "--max_new_tokens=40"],  # past block_size
    "shared": ["--num_samples=3", "--max_new_tokens=16"],
    "torch": ["--num_samples=3", "--max_new_tokens=16", "--engine=torch"],
    "int8": ["--num_samples=3", "--max_new_tokens=16", "--cache=int8"],
}


def run_script(*args):
    """Its stdout and stderr. A refusal raises SystemExit or ValueError."""
    sys.argv = list(args)
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        runpy.run_path(args[0], run_name="__main__")
    return stdout.getvalue(), stderr.getvalue()


def decode_each_way(run_directory):
    saved = load_checkpoint(run_directory)
    model = build_model(saved).eval()
    prompt = saved.tokenizer.encode(PROMPT)
    result = {
        "config": vars(saved.config),
        "val_loss": saved.val_loss,
        "uncached": decode_without_cache(model, prompt, 40)[len(prompt) :],
        "generate": model.generate([prompt], 40, temperature=0)[0][len(prompt) :],
    }
    flags = [f"--out_dir={run_directory}", f"--start={PROMPT}", "--temperature=0", "--device=cpu"]
    for name, request_flags in REQUESTS.items():
        stdout, stderr = run_script("sample.py", "--json", *flags, *request_flags)
        result[name] = json.loads(stdout) | {"stderr": stderr}
    return result


def capture_error(function, *args):
    """None, or the exception's type and message."""
    try:
        function(*args)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None


def main():
    result = {"train_stderr": run_script("train.py", *sys.argv[1:], "--out_dir=run")[1]}
    result["trained"] = decode_each_way("run")
    flags = ["--init_from=run", "--n_kv_head=2", "--fit_iters=4", "--out_dir=converted"]
    result["conversion_error"] = capture_error(run_script, "train.py", *flags)
    suggests_mean_pooling = "--pool=mean" in str(result["conversion_error"])
    if suggests_mean_pooling:
        run_script("train.py", *flags, "--pool=mean")
    if suggests_mean_pooling or not result["conversion_error"]:
        result["converted"] = decode_each_way("converted")
    result["export_error"] = capture_error(export.main, {"init_from": "run", "out_dir": "exported"})
    print(json.dumps(result))


if __name__ == "__main__":
    main()
