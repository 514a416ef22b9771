"""Stock clients call Apiary's expert server, and Apiary's client calls the stock one."""

import concurrent.futures
import json
import pathlib
import re
import subprocess
import sys

import pytest
import torch
from hivemind.moe import RemoteMixtureOfExperts, RemoteSwitchMixtureOfExperts
from hivemind.moe.server.dht_handler import get_experts
from hivemind.moe.server.layers import name_to_block
from safetensors.torch import load_file, save_file

HIDDEN = 256


def assert_close(got, expected, tolerance=2e-5):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


@pytest.fixture
def serve(swarm, tmp_path):
    """Starts an Apiary server. Returns its remote expert, and a local hivemind module with the same weights."""

    def start(*flags, kind="ffn", hidden=HIDDEN):
        module = name_to_block[kind](hidden)
        save_file(module.state_dict(), tmp_path / "weights.safetensors")
        flags = ["--expert_cls", kind, "--hidden_dim", hidden, "--weights", tmp_path / "weights.safetensors", *flags]
        (expert,) = get_experts(swarm.stock(swarm.apiary("server", *flags), client_mode=True), ["expert.0"])
        return expert, module

    return start


@torch.no_grad()
def test_remote_expert_forward_gives_the_right_numbers(serve):
    expert, module = serve()
    for rows in 1, 33, 2048, 10_000:  # The last batch is streamed, in three chunks.
        inputs = torch.randn(rows, HIDDEN)
        assert_close(expert(inputs), module(inputs))


def test_merged_requests_each_get_their_own_answer(serve):
    expert, module = serve()
    batches = [torch.randn(rows, HIDDEN) for rows in range(1, 81)]
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        for inputs, output in zip(batches, threads.map(expert, batches), strict=True):
            assert_close(output, module(inputs))


@torch.no_grad()
def test_a_wrong_request_gets_an_error_with_the_reason_and_the_next_one_works(serve):
    expert, _ = serve("--max_batch_size", 3000, kind="nop")
    with pytest.raises(Exception, match=r"takes float32 \[2, 256\]"):
        expert(torch.randn(2, HIDDEN + 1))
    with pytest.raises(Exception, match="max_batch_size is 3000"):
        expert(torch.randn(3001, HIDDEN))
    inputs = torch.randn(3000, HIDDEN)
    assert torch.equal(expert(inputs), inputs)


def input_gradient(function, inputs, gradient, *more):
    inputs = inputs.clone().requires_grad_()
    function(inputs, *more).backward(gradient)
    return inputs.grad


@pytest.mark.parametrize("kind", ["ffn", "det_dropout"])
def test_unary_and_streamed_training_and_its_checkpoint_match_pytorch(serve, swarm, tmp_path, kind):
    expert, module = serve(
        "--optimizer", "sgd", "--clip_grad_norm", 3, "--checkpoint_dir", tmp_path / "saved", kind=kind
    )
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    for rows in 5, 5000, 40:
        inputs, gradient = torch.randn(2, rows, HIDDEN)
        masks = [torch.randint(2, (rows, HIDDEN))] if kind == "det_dropout" else []
        got, expected = (input_gradient(function, inputs, gradient, *masks) for function in (expert, module))
        # Among millions of ReLUs, rounding flips a few, and each changes a whole row.
        assert ((got - expected).abs().amax(1) < 1e-4).float().mean() > 0.99
        torch.nn.utils.clip_grad_norm_(module.parameters(), 3)
        optimizer.step()
        optimizer.zero_grad()
    assert swarm.stop_apiary(0) == 0
    assert_close(load_file(max((tmp_path / "saved/expert.0").iterdir())), module.state_dict())


@pytest.mark.parametrize(("kind", "codec"), [("ffn", "NONE"), ("nop", "NONE"), ("ffn", "UNIFORM_8BIT")])
def test_bfloat16_of_either_width_is_answered_in_bfloat16(serve, monkeypatch, kind, codec):
    expert, module = serve("--compression", codec, "--optimizer", "none", kind=kind)
    for is_wide in True, False:
        monkeypatch.setattr("hivemind.compression.base.USE_LEGACY_BFLOAT16", is_wide)
        for rows in 3, 8192:  # At 2 bytes a value, the second batch is exactly one chunk.
            inputs, gradient = torch.randn(2, rows, HIDDEN).bfloat16()
            got = expert(inputs), input_gradient(expert, inputs, gradient)
            expected = module(inputs.float()), input_gradient(module, inputs.float(), gradient.float())
            for ours, theirs in zip(got, expected, strict=True):
                assert ours.dtype == torch.bfloat16
                if codec == "NONE":
                    torch.testing.assert_close(ours.float(), theirs, atol=2e-5, rtol=2**-8)
                else:
                    assert (ours - theirs).std() < 0.08


def test_a_transformer_matches_hiveminds_except_for_its_random_dropout(serve):
    expert, module = serve("--optimizer", "none", kind="transformer", hidden=32)
    inputs, gradient = torch.randn(2, 1, 128, 32).expand(2, 200, 128, 32)
    mask = (torch.arange(128) >= 100).expand(200, 128)
    for measure in lambda f: f(inputs, mask), lambda f: input_gradient(f, inputs, gradient, mask):
        got, expected = measure(expert), measure(module)
        assert_close(got.mean(0), expected.mean(0), 0.1)
        assert 0.95 < got.std(0).mean() / expected.std(0).mean() < 1.05


@pytest.mark.parametrize("codec", ["FLOAT16", "MEANSTD_16BIT", "UNIFORM_8BIT", "QUANTILE_8BIT"])
def test_compression(serve, codec):
    expert, module = serve("--compression", codec, "--optimizer", "none")
    assert expert.info["forward_schema"][0][0].compression != 0
    for rows in 30, 3000:
        inputs, gradient = torch.randn(2, rows, HIDDEN)
        for measure in lambda f, x=inputs: f(x), lambda f, x=inputs, g=gradient: input_gradient(f, x, g):
            assert 1e-6 < (measure(expert) - measure(module)).std() < (0.001 if "16" in codec else 0.08)


@pytest.mark.parametrize("layer", [RemoteMixtureOfExperts, RemoteSwitchMixtureOfExperts])
def test_a_stock_mixture_trains(swarm, layer):
    flags = ["--num_experts", 6, "--expert_pattern", "ffn.[0:3].[0:3]", "--hidden_dim", 16, "--learning_rate", 0.003]
    dht = swarm.stock(swarm.apiary("server", *flags, "--compression", "FLOAT16"), client_mode=True)
    mixture = layer(in_features=16, grid_size=(3, 3), dht=dht, uid_prefix="ffn.", k_best=2)
    optimizer = torch.optim.Adam(mixture.parameters(), lr=0.01)
    inputs, targets = torch.randn(2, 4, 16)
    losses = []
    for _ in range(30):
        outputs = mixture(inputs.clone())
        loss = (outputs[0] - inputs - targets if isinstance(outputs, tuple) else outputs - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_the_example_in_the_manual_trains(swarm):
    manual = (pathlib.Path(__file__).parents[2] / "docs/experts.md").read_text()
    flags = re.search(r"^\./run real (server .*)", manual, re.MULTILINE)[1].replace("'", "").split()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    command = [sys.executable, "-c", example, *swarm.apiary(*flags)]
    losses = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout.split()
    assert float(losses[-1]) < float(losses[0]) / 2


@pytest.mark.parametrize(("compression", "hidden", "batch", "steps"), [("float16", 16, 64, 150), ("none", 64, 9000, 4)])
def test_our_client_trains_against_hivemind_server(swarm, tmp_path, compression, hidden, batch, steps):
    root = swarm.apiary("dht")
    flags = ["--num_experts", 4, "--expert_pattern", "theirs.[0:2].[0:2]", "--hidden_dim", hidden, "--num_handlers", 2]
    swarm.stock_server(*flags, "--compression", compression.upper(), joins=root, log_path=tmp_path / "server.log")
    for prefix in "theirs.0.", "theirs.1.":
        swarm.wait_for_entries(prefix, 2, root)
    flags = ["--expert_prefix", "theirs", "--grid_size", "2x2", "--hid_dim", hidden, "--batch_size", batch]
    flags += ["--num_steps", steps, "--compression", compression, "--timeout", "60s", "--timeout_after_k_min", "60s"]
    command = [swarm.real, "train", *map(str, flags), "--initial_peers", *root]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=200, check=True).stdout)
    assert (figures["steps"], figures["failed_calls"]) == (steps, 0)
    assert figures["final_loss"] < figures["initial_loss"] * (0.6 if steps > 100 else 1)
