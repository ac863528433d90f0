"""Runs an example in a worker that was forked after the slow imports."""

import contextlib
import io
import logging
import os
import re
import runpy
import sys
import traceback
from pathlib import Path

# The frameworks load these on first use.
from diffusers import DDPMScheduler, UNet2DModel  # noqa: F401
from peft import get_peft_model  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, GPT2Config

import zswarm.integrations.lightning
import zswarm.integrations.transformers  # noqa: F401
from tests.optim.test_script_checks import MISTAKES

EXAMPLES = Path(__file__).parents[2] / "examples"


class Script:
    def __init__(self, **environment):
        os.environ.update(environment)
        sys.path.insert(0, str(EXAMPLES))

    def run(self, name, arguments):
        """Returns what it printed."""
        sys.argv = [name, *map(str, arguments)]
        path = str(EXAMPLES / name)  # on Python 3.10, inspect fails on a `__file__` that is a Path
        return self._captured(lambda: runpy.run_path(path, run_name="__main__"))[1]

    def call(self, name, function, arguments):
        return self._captured(lambda: runpy.run_path(str(EXAMPLES / name))[function](*arguments))

    def save_tiny_language_model(self, folder):
        config = GPT2Config(vocab_size=384, n_positions=64, n_embd=32, n_layer=1, n_head=2)
        config.bos_token_id = config.eos_token_id = 1
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        ByT5Tokenizer().save_pretrained(folder)
        AutoTokenizer.from_pretrained(folder)

    def close(self):
        pass

    @staticmethod
    def _captured(work):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            logging.getLogger("zswarm.optim").addHandler(
                logging.StreamHandler(log := io.StringIO())
            )
            try:
                result = work()
                assert not re.search("|".join(MISTAKES), log.getvalue()), log.getvalue()
                return result, output.getvalue()
            except SystemExit:
                raise RuntimeError(traceback.format_exc() + output.getvalue()) from None
