"""What the command imports before it gets to work, and Ctrl-C meanwhile."""

from subprocess import PIPE

import pytest

import vlm
from tests.batch.stand_in import python

INTERRUPTED = """
import os, signal, sys

class Keyboard:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            try:
                os.kill(os.getpid(), signal.SIGINT)
            except KeyboardInterrupt:  # as numpy's extension module does
                raise ImportError(name)

sys.meta_path.insert(0, Keyboard())
from vlm_api.cli import main
sys.exit(main(["serve", "--help"]))
"""
LISTED = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from vlm_api.cli import main
main(["--help"])
"""


@pytest.mark.parametrize("module", ["vlm", "msgspec"])
def test_ctrl_c_during_the_first_imports_is_quiet(module):
    command = python("-c", INTERRUPTED, module, stdout=PIPE, stderr=PIPE)
    assert (*command.communicate(), command.returncode) == ("", "", 130)


def test_the_list_of_commands_imports_none_of_them_nor_the_engine():
    listing, modules = python("-c", LISTED, stdout=PIPE, stderr=PIPE).communicate()
    assert "Serves the model through OpenAI's" in listing
    assert {"numpy", "vlm.engine", "vlm_api.cli.commands.serve"}.isdisjoint(modules.split())


def test_each_export_is_listed_and_no_other_name_is_made_up():
    assert [getattr(vlm, name).__name__ for name in vlm.__all__] == vlm.__all__
    assert {*vlm.__all__} <= {*dir(vlm)}
    with pytest.raises(ImportError, match="cannot import name 'Engine' from 'vlm'"):
        from vlm import Engine  # noqa: F401
