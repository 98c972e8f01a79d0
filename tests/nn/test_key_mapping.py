from torch import nn

from harness.nn import map_state_dict_keys

MODEL = nn.Sequential(nn.Linear(1, 1))
RENAMES = {r"^(old|older)\.": "layer.", r"^layer\.": "0."}


def test_renames_apply_in_order_and_only_unused_keys_are_dropped():
    state_dict = {"old.weight": 1, "0.bias": 2, "old.unknown": 3, "head": 4, "head.weight": 5}
    converted = map_state_dict_keys(state_dict, MODEL, RENAMES, unused="head")
    assert converted == {"0.weight": 1, "0.bias": 2, "old.unknown": 3, "head.weight": 5}


def test_no_tensor_overwrites_another():
    state_dict = {"old.weight": 1, "older.weight": 2, "old.bias": 3, "0.bias": 4}
    converted = map_state_dict_keys(state_dict, MODEL, RENAMES)
    assert converted == {"0.weight": 1, "older.weight": 2, "old.bias": 3, "0.bias": 4}
