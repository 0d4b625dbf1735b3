import math

import pytest
import torch

from ernie_kernels import rotary_table, uni_rope
from ernie_kernels.fused import reference
from tests.kernels.fused.cases import CASES, check_against_reference, randn
from tests.support.ops import assert_identical


def test_text_positions_match_transformers():
    ernie = pytest.importorskip("transformers.models.ernie4_5_moe.modeling_ernie4_5_moe")
    config = ernie.Ernie4_5_MoeConfig(head_dim=96, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    x, index = torch.randn(1, 50, 2, 96), torch.randint(131_072, (1, 50))
    cos, sin = ernie.Ernie4_5_MoeRotaryEmbedding(config)(x, index)
    expected, _ = ernie.apply_rotary_pos_emb(x, x, cos, sin, unsqueeze_dim=2)
    torch.testing.assert_close(uni_rope(x, rotary_table(index[..., None].expand(1, 50, 3).float(), 96, 1e6)), expected)


def test_pairs_take_turns_with_t_h_and_w():
    t, h, w = 2.0, -0.5, 7.25
    angles = [t, h / 2, w / 4, t / 8, h / 16]
    expected = torch.tensor([[math.cos(angle), math.sin(angle)] for angle in angles])
    torch.testing.assert_close(rotary_table(torch.tensor([t, h, w]), 10, 32.0), expected)


def test_slice_of_a_fused_projection_is_not_copied(device):
    qkv = randn(2, 9, 8 * 16, device=device)
    table = rotary_table(torch.rand(2, 9, 3, device=device), 16, 100.0)

    def keys(qkv):
        return qkv.unflatten(-1, (8, 16))[:, :, 4:6]

    check_against_reference(lambda x: uni_rope(keys(x), table), lambda x: reference.uni_rope(keys(x), table), qkv)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        uni_rope(keys(qkv), table)
    names = {event.name for event in profile.events()}
    assert "ernie::uni_rope" in names and "aten::clone" not in names


@pytest.mark.parametrize("batch", [1, 2])
def test_heads_may_come_first_in_memory(device, batch):
    x = randn(batch, 3, 5, 8, device=device).transpose(1, 2)
    table = rotary_table(torch.rand(batch, 5, 3, device=device), 8, 100.0)
    check_against_reference(uni_rope, reference.uni_rope, x, table)


def test_one_table_serves_a_whole_batch(device):
    x, table = CASES["uni_rope"].inputs(5, 8, device=device)
    expected = uni_rope(x, table[:1].repeat(2, 1, 1, 1))
    assert_identical([uni_rope(x, table[0]), uni_rope(x, table[:1])], [expected, expected])


def test_bad_input_is_refused():
    x, table = CASES["uni_rope"].inputs(5, 8)
    for call, message in [
        (lambda: uni_rope(x, table[:, :4]), r"needs \[2, 5, 8, 2\]"),
        (lambda: uni_rope(x[..., :15], table), "even dim"),
        (lambda: uni_rope(x, table.bfloat16()), "table must be float32"),
        (lambda: uni_rope(x, table.clone().requires_grad_()), "need no gradient"),
        (lambda: rotary_table(torch.zeros(5), 8, 1e4), r"positions must be \[..., 3\]"),
        (lambda: rotary_table(torch.zeros(3).bfloat16(), 8, 1e4), "make them in float32"),
        (lambda: rotary_table(torch.zeros(3), 7, 1e4), "head_dim is 7"),
        (lambda: rotary_table(torch.zeros(3), 8, 0), "base is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_scaled_frequencies_are_those_of_llama_3():
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(rope_parameters=rope, head_dim=64, max_position_embeddings=131072)
    expected, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
    cos, sin = rotary_table(torch.ones(3), 64, 5e5, (32.0, 1.0, 4.0, 8192)).unbind(-1)
    torch.testing.assert_close(torch.atan2(sin, cos), expected, rtol=1e-5, atol=0)
