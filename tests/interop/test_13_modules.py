"""PyTorch modules as experts: apiary.Server and apiary-server, and the Python client, each also against stock."""

import collections
import contextlib
import copy
import functools
import pathlib
import re
import subprocess
import threading
import time

import apiary
import custom_experts
import hivemind
import pytest
import torch
from apiary import ApiaryError, BatchTensorDescriptor, ModuleBackend, layers
from apiary.schemas import unpack_info
from apiary.server_command import main
from hivemind.moe.server.layers import name_to_block
from hivemind.utils.tensor_descr import BatchTensorDescriptor as StockDescriptor
from safetensors.torch import load_file, save_file
from training import in_threads

HIDDEN = 16
CUSTOM = ["--custom_module_path", custom_experts.__file__, "--expert_cls", "tagger", "--hidden_dim", HIDDEN]
assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=0)


@pytest.fixture
def create(new_dht):
    """Returns a function like Server.create, whose servers are in the swarm of new_dht."""
    with contextlib.ExitStack() as stack:
        defaults = {"initial_peers": new_dht().get_visible_maddrs(), "hidden_dim": HIDDEN, "start": True}
        yield lambda **options: stack.enter_context(apiary.Server.create(**defaults | options))


@pytest.fixture
def serve(new_dht):
    """Returns a function that serves one module, and returns its remote expert."""
    client = new_dht()

    def start(module, uid="own.0", **options):
        options.setdefault("args_schema", [BatchTensorDescriptor(HIDDEN)])
        stack.enter_context(apiary.Server(new_dht(), {uid: ModuleBackend(uid, module, **options)}, start=True))
        return apiary.get_experts(client, [uid])[0]

    with contextlib.ExitStack() as stack:
        yield start


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def train_beside_a_local_copy(expert):
    local = custom_experts.Tagger(HIDDEN)
    optimizer, first = torch.optim.SGD(local.parameters(), lr=0.01), copy.deepcopy(local)
    for rows in 7, 1, 40, 5:
        tags, values, results = torch.randint(10, (rows, 5)), torch.randn(rows, HIDDEN), []
        for module in expert, local:
            inputs = values.clone().requires_grad_()
            wide, narrow = module(inputs, tags)
            (wide.square().sum() + narrow.sum()).backward()
            results.append((wide, narrow, inputs.grad))
        optimizer.step()
        optimizer.zero_grad()
        assert_close(*results)
    assert (first(values, tags)[0] - wide).abs().max() > 0.01, "it has not trained"
    values, tags = torch.randn(16_000, 4 * HIDDEN)[:, ::4], torch.randint(10, (16_000, 40))  # streamed, and longer
    assert_close(expert(values, tags), local(values, tags))


def test_a_stock_client_trains_a_custom_module_under_apiary_server_which_needs_no_hivemind(swarm, tmp_path):
    flags = [*CUSTOM, "--optimizer", "sgd", "--expert_uids", "tag.0", "tag.0", "--checkpoint_dir", tmp_path]
    client = swarm.stock(swarm.apiary_server(*flags, without=["hivemind"]), client_mode=True)
    (expert,) = hivemind.moe.get_experts(client, ["tag.0"])
    train_beside_a_local_copy(expert)
    with pytest.raises(Exception, match="IndexError: index out of range"):
        expert(torch.randn(2, HIDDEN), torch.full((2, 5), 10))
    assert swarm.stop_apiary(0) == 0
    saved = load_file(max((tmp_path / "tag.0").iterdir()))
    assert (saved["mixer.bias"] - custom_experts.Tagger(HIDDEN).mixer.bias).abs().max() > 0.01


def test_our_client_trains_a_custom_module_under_a_stock_server(swarm, new_dht, tmp_path):
    dht = new_dht()
    flags = [*CUSTOM, "--optimizer", "sgd", "--expert_uids", "tag.0", "--num_handlers", 1]
    swarm.stock_server(*flags, joins=dht.get_visible_maddrs(), log_path=tmp_path / "log")
    swarm.wait_for_entries("tag.0.", 1, dht.get_visible_maddrs())
    expert, missing = apiary.get_experts(dht, ["tag.0", "tag.1"], return_future=True).result()
    assert missing is None
    train_beside_a_local_copy(expert)
    with pytest.raises(ApiaryError, match=r"tag\.0: .*index out of range"):
        expert(torch.randn(2, HIDDEN), torch.full((2, 5), 10))
    layer = apiary.RemoteMixtureOfExperts(in_features=HIDDEN, grid_size=[2], dht=dht, uid_prefix="tag.", k_best=2)
    inputs = torch.randn(3, HIDDEN), torch.randint(10, (3, 5))
    assert_close(layer(*inputs), expert(*inputs))


def test_where_hivemind_is_installed_its_own_decorator_counts(create, new_dht):
    create(expert_cls="tagger", max_batch_size=16_000, optim_cls=functools.partial(torch.optim.SGD, lr=0.01))
    train_beside_a_local_copy(*apiary.get_experts(new_dht(), ["expert.0"]))


@pytest.mark.parametrize("kind", ["ffn", "transformer", "det_dropout", "nop"])
def test_the_built_in_classes_equal_hiveminds(kind):
    theirs, ours = (each[kind](32).train(kind != "transformer") for each in (name_to_block, layers.name_to_block))
    ours.load_state_dict(theirs.state_dict())
    sample = layers.name_to_input[kind](3, 32)
    inputs = [
        torch.randn(each.shape) if each.is_floating_point() else (torch.rand(each.shape) < 0.3).to(each.dtype)
        for each in (sample if isinstance(sample, tuple) else [sample])
    ]
    assert_close(ours(*inputs), theirs(*inputs))


def test_keywords_nested_outputs_and_any_types_reach_both_clients(serve, swarm):
    def forward(half, *, scale, flags):
        return {"b": (half * 2, flags.logical_not()), "a": scale.double().square()}

    schemas = {
        "args_schema": [BatchTensorDescriptor(2, 3, dtype=torch.bfloat16)],
        "kwargs_schema": {
            "scale": BatchTensorDescriptor(),
            "flags": StockDescriptor(0, dtype=torch.bool),
        },
    }
    ours = serve(Function(forward), **schemas)
    (stock,) = hivemind.moe.get_experts(swarm.stock(ours.dht.get_visible_maddrs(), client_mode=True), ["own.0"])
    for expert in ours, stock:
        half, scale = torch.randn(4, 2, 3).bfloat16().requires_grad_(), torch.randn(4, requires_grad=True)
        outputs = expert(half, scale=scale, flags=torch.zeros(4, 0, dtype=torch.bool))
        assert_close(outputs, forward(half, scale=scale, flags=torch.zeros(4, 0, dtype=torch.bool)))
        (outputs["a"].sum() + outputs["b"][0].sum()).backward()
        assert_close([half.grad, scale.grad], [torch.full_like(half, 2), 2 * scale])
    with pytest.raises(TypeError, match=r"1 positional inputs, and the keywords \['flags', 'scale'\]"):
        ours(half)


def test_requests_merge_only_with_their_like_and_an_exception_fails_only_its_batch(serve):
    shapes, is_open = [], threading.Event()

    def forward(rows):
        shapes.append(tuple(rows.shape))
        assert len(shapes) == 1 or is_open.wait(10)
        if rows.shape[1] == 3:
            raise KeyError("three is a crowd")
        return rows.add_(1)

    expert = serve(Function(forward), max_batch_size=100)

    def call(index):
        time.sleep(0.3 * (index > 0) + 0.7 * (index == 13))
        if index == 13:
            return is_open.set()
        rows = torch.randn(index + 1, 1 + index % 3)
        if rows.shape[1] != 3:
            return assert_close(expert(rows), rows + 1)
        with pytest.raises(ApiaryError, match="own.0: .*KeyError: 'three is a crowd'"):
            expert(rows)

    in_threads(call, 14)
    assert sorted(shapes[2:]) == [(26, 2), (30, 3), (34, 1)]
    for rows, words in (torch.ones(101, 1), "max_batch_size is 100"), (torch.ones(0, 1), "empty"):
        with pytest.raises(ApiaryError, match=words):
            expert(rows)


def test_a_module_may_keep_its_input_change_it_in_place_and_answer_with_far_more(serve):
    kept = []
    expert = serve(Function(lambda rows: kept.append(rows) or rows.relu_().repeat(1, 20_000)))
    batches = [torch.randn(5, HIDDEN, requires_grad=True) for _ in range(3)]
    for rows in batches:
        expert(rows).mul_(0.5).sum().backward()
        assert_close(rows.grad, 10_000.0 * (rows > 0))
    assert_close(kept[1::2], [rows.relu() for rows in batches])


def test_a_result_with_other_rows_or_a_late_one_is_an_error(serve):
    expert = serve(Function(lambda rows: time.sleep(len(rows) == 2) or rows[:3]))
    with pytest.raises(ApiaryError, match=r"result 0 is float32 \[3, 16\], and the batch has 4 rows"):
        expert(torch.ones(4, HIDDEN))
    expert.timeout = 0.2
    with pytest.raises(ApiaryError, match="the time was up"):
        expert(torch.ones(2, HIDDEN))


@pytest.mark.parametrize("compression", ["FLOAT16", hivemind.proto.runtime_pb2.UNIFORM_8BIT])
def test_inputs_and_their_gradients_travel_compressed(create, new_dht, compression):
    create(expert_cls="nop", compression=compression)
    (expert,) = apiary.get_experts(new_dht(), ["expert.0"])
    rows, gradient = torch.randn(300, HIDDEN, requires_grad=True), torch.randn(300, HIDDEN)
    outputs = expert(rows)
    outputs.backward(gradient)
    assert 0 < (outputs - rows).abs().mean() < 0.02 and 0 < (rows.grad - gradient).abs().mean() < 0.02


def take_steps(dht, seeds):
    (expert,) = apiary.get_experts(dht, ["ffn.3"])
    for seed in seeds:
        rows = torch.randn(8, HIDDEN, generator=torch.Generator().manual_seed(seed))
        (expert(rows) * rows.flip(0)).sum().backward()
    return expert(torch.eye(HIDDEN)).detach()


def test_a_run_resumes_from_checkpoints_also_in_real_server_and_past_a_damaged_one(swarm, tmp_path, caplog):
    save_file(layers.Feedforward(HIDDEN).state_dict(), first := tmp_path / "first.safetensors")
    settings = {"hidden_dim": HIDDEN, "weights": first, "scheduler": "linear", "num_warmup_steps": 2}
    settings |= {"num_training_steps": 20, "clip_grad_norm": 5, "expert_pattern": "ffn.[3:4]", "num_experts": 1}

    def run(seeds, **options):
        with (
            apiary.Server.create(**settings | options, start=True) as server,
            apiary.DHT(server.dht.get_visible_maddrs()) as dht,
        ):
            return take_steps(dht, seeds)

    expected, folder = run(range(12)), tmp_path / "saved"
    run(range(3), checkpoint_dir=folder)
    run(range(3, 6), checkpoint_dir=folder, expert_pattern="ffn.[0:1000]")
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    with apiary.DHT(swarm.apiary("server", *flags, "--checkpoint_dir", folder)) as dht:
        take_steps(dht, range(6, 9))
        with pytest.raises(ValueError, match="another server is using"):
            run([], checkpoint_dir=folder)
    assert swarm.stop_apiary(0) == 0
    good = load_file(max((folder / "ffn.3").iterdir()))
    save_file(good | {"ffn.bias": good["ffn.bias"] * torch.nan}, folder / "ffn.3/checkpoint_98.safetensors")
    (folder / "ffn.3/checkpoint_99.safetensors").write_bytes(first.read_bytes()[:-9])
    assert_close(run(range(9, 12), checkpoint_dir=folder, keep_checkpoints=1), expected, atol=1e-3)
    assert (run([]) - expected).abs().max() > 0.02
    assert "ffn.bias holds a NaN" in caplog.text and "checkpoint_99.safetensors is damaged" in caplog.text
    names = {path.name.removeprefix("checkpoint_") for path in (folder / "ffn.3").iterdir()}
    assert names == {"98.safetensors.damaged", "99.safetensors.damaged", "100.safetensors"}
    with pytest.raises(ValueError, match="does not fit this expert"):
        run([], checkpoint_dir=folder, hidden_dim=8, weights=None)


def test_it_resumes_from_hiveminds_checkpoint_and_one_callers_nan_changes_nothing(create, new_dht, tmp_path):
    module = name_to_block["ffn"](HIDDEN)
    (tmp_path / "ffn.3").mkdir()
    torch.save({"module": module.state_dict()}, tmp_path / "ffn.3/checkpoint_last.pt")
    create(expert_pattern="ffn.[0:99]", checkpoint_dir=tmp_path)
    dht = new_dht()
    apiary.get_experts(dht, ["ffn.3"])[0](torch.full((2, HIDDEN), torch.nan)).sum().backward()
    assert_close(take_steps(dht, []), module(torch.eye(HIDDEN)))


def test_shutdown_answers_the_requests_in_hand_and_a_dht_may_go_first(create):
    server, other = create(expert_cls="nop_delay"), create(expert_cls="nop")
    assert list(other.module_backends) == ["expert.1"]
    (expert,) = apiary.get_experts(other.dht, ["expert.0"])
    rows = torch.randn(2, HIDDEN)
    assert expert.info
    assert_close(in_threads(lambda index: time.sleep(0.2) or server.shutdown() if index else expert(rows), 2)[0], rows)
    other.dht.shutdown()
    other.join(5)
    assert not server.is_alive() and not other.is_alive()


def mixture_by_hand(layer, modules, inputs):
    scores, rows = layer.proj(inputs.mean(1)), []
    is_switch = isinstance(layer, apiary.RemoteSwitchMixtureOfExperts)
    for row, (first, second) in zip(inputs, (each.split(2) for each in scores), strict=True):
        cells = sorted(modules, key=lambda cell: -(first[cell[0]] + second[cell[1]]))[: layer.k_best]
        weights = torch.stack([first[x] + second[y] for x, y in cells]).softmax(0)
        if is_switch:
            weights = [first.softmax(0)[x] * second.softmax(0)[y] for x, y in cells]
        rows.append(is_switch * row + sum(w * modules[cell](row) for w, cell in zip(weights, cells, strict=True)))
    return torch.stack(rows)


@pytest.mark.parametrize("kind", [apiary.RemoteMixtureOfExperts, apiary.RemoteSwitchMixtureOfExperts])
def test_a_mixture_gives_the_outputs_and_gradients_of_a_local_one(create, new_dht, kind):
    server = create(num_experts=4, expert_pattern="ffn.[0:2].[0:2]", optim_cls=None)
    modules = {(int(uid[4]), int(uid[6])): copy.deepcopy(each.module) for uid, each in server.module_backends.items()}
    layer = kind(
        in_features=HIDDEN, grid_size=(2, 2), dht=new_dht(client_mode=True), uid_prefix="ffn.", k_best=2
    ).eval()
    values, gradient, results = torch.randn(9, 3, HIDDEN), torch.randn(9, 3, HIDDEN), []
    for function in layer, functools.partial(mixture_by_hand, layer, modules):
        outputs = function(inputs := values.clone().requires_grad_())
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        results.append([outputs, *torch.autograd.grad(outputs, [inputs, layer.proj.weight], gradient)])
    assert_close(*results)


def test_the_switchs_loss_balances_the_load(create, new_dht):
    create(num_experts=4, expert_pattern="nop.[0:4]", expert_cls="nop")
    layer = apiary.RemoteSwitchMixtureOfExperts(in_features=HIDDEN, grid_size=[4], dht=new_dht(), uid_prefix="nop")
    layer.proj.bias.data[0] = 4
    optimizer, peaks = torch.optim.Adam(layer.parameters(), lr=0.1), []
    for _ in range(50):
        optimizer.zero_grad()
        layer(torch.randn(64, HIDDEN))[1].backward()
        optimizer.step()
        peaks.append(layer.grid_utilization[0])
    assert max(peaks) > 0.5 and peaks[-1] < 0.35


def test_a_mixture_goes_on_without_slow_failing_and_odd_experts(serve, new_dht):
    calls = collections.Counter()

    def answer(index, rows):
        calls[index] += 1
        time.sleep(2 * (index == 2 and len(rows) == 4))
        assert index != 3 or len(rows) == 3
        return rows * torch.nan if index == 4 else rows[:, :2] if index == 5 and len(rows) == 4 else rows * 2

    for index in range(6):
        serve(Function(functools.partial(answer, index)), f"mix.{index}")
    options = {"in_features": HIDDEN, "grid_size": [6], "dht": new_dht(), "uid_prefix": "mix.", "k_best": 6}
    layer = apiary.RemoteMixtureOfExperts(**options, timeout_after_k_min=0.5, detect_anomalies=True)
    calls.clear()
    for _ in range(2):
        outputs = layer(rows := torch.randn(4, HIDDEN, requires_grad=True))
        outputs.sum().backward()
        assert_close([outputs, rows.grad], [2 * rows, torch.full_like(rows, 2)])
    assert calls == {0: 4, 1: 4, 2: 1, 3: 1, 4: 1, 5: 1}
    with pytest.raises(TimeoutError, match="4 of 4 samples had fewer than 5 answers"):
        apiary.RemoteMixtureOfExperts(**options, k_min=5, forward_timeout=0.5)(rows)
    with pytest.raises(ApiaryError, match=r"none is declared under other\. within the grid \(6,\)"):
        apiary.RemoteMixtureOfExperts(**options | {"uid_prefix": "other"})(rows)


@pytest.mark.parametrize(
    "data", [b"", b"\x80", b"\x91\x01", b"\x82\xaeforward_schema\x92\x90\x80\xaeoutputs_schema\x90"]
)
def test_a_malformed_schema_is_an_error(data):
    with pytest.raises(ApiaryError, match="schema is malformed"):
        unpack_info(data)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--expert_cls fnn", "no expert class 'fnn'; there are det_dropout, ffn"),
        ("--custom_module_path missing.py", "there is no file missing.py"),
        ("--expert_uids a.0 --num_experts 2", "in one way"),
        ("--expert_uids a", '"a" is no uid'),
        ("--expert_pattern a.[0:2] --num_experts 3", "gives 2 uids"),
        ("--scheduler linear", "needs num_warmup_steps"),
        ("--compression zip", "compression is one of"),
        ("--update_period 5 --expiration 4", "longer than update_period"),
        ("--min_batch_size 9 --max_batch_size 8", "min_batch_size must be"),
        ("--device cuda:99", "no device cuda:99"),
        ("--device gpu", "device"),
        ("--weights missing.safetensors", "missing.safetensors"),
    ],
)
def test_bad_flags_get_a_message(flags, words, capsys):
    assert main(["--hidden_dim", "4", *flags.split()]) != 0
    assert words in capsys.readouterr().err


def test_every_flag_of_hivemind_server_is_taken_and_real_server_names_the_command(swarm, capsys):
    source = (pathlib.Path(hivemind.__file__).parent / "hivemind_cli/run_server.py").read_text()
    flags = set(re.findall(r"""['"](--\w+)['"]""", source))
    with pytest.raises(SystemExit):
        main(["--help"])
    assert len(flags) > 25
    assert flags - set(re.findall(r"--\w+", capsys.readouterr().out)) == set()
    refusal = subprocess.run([swarm.real, "server", "--custom_module_path", "a.py"], capture_output=True, text=True)
    assert refusal.returncode == 2 and "apiary-server" in refusal.stderr


def manual_examples(page):
    return re.findall(
        r"```python\n(.*?)```", (pathlib.Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL
    )


def test_the_examples_in_the_manual_run(create, tmp_path, monkeypatch, capsys):
    _, module, client = manual_examples("experts.md")
    (tmp_path / "my_experts.py").write_text(module)
    server = create(
        custom_module_path=tmp_path / "my_experts.py", expert_cls="gated", hidden_dim=64, expert_uids=["gated.0"]
    )
    monkeypatch.setattr("sys.argv", ["client.py", *server.dht.get_visible_maddrs()])
    exec(client, {})
    assert float(capsys.readouterr().out) > 0
    exec(manual_examples("transfer.md")[0], {})
    assert int(capsys.readouterr().out) == 999_999 * 1_000_000 // 2
