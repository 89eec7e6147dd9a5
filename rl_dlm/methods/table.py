"""The table of methods. A new one takes a folder beside this file, and a line here."""

from rl_dlm.methods.crocodil.config import CROCODIL
from rl_dlm.methods.dsl.config import DSL
from rl_dlm.methods.multi_block.config import MULTI_BLOCK
from rl_dlm.methods.uniform.config import UNIFORM

METHODS = [
    MULTI_BLOCK,
    DSL,
    CROCODIL,
    UNIFORM,
]
