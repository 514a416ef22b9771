"""apiary-server: serves PyTorch modules as experts, with the flags of hivemind-server."""

import contextlib
import functools
import logging
import resource
import signal
import sys
from typing import IO, Any

import apiary

USAGE_ERROR, FAILURE = 2, 1
DESCRIPTION = """Serves and trains PyTorch modules as experts, in place of hivemind-server, until SIGINT or SIGTERM.
Once they can be found, it prints "ready" and its addresses on standard output."""
EXAMPLE = "Example: apiary-server --custom_module_path my_experts.py --expert_cls my_block --expert_uids my.0 my.1"
LEARNING_RATES = {"adam": 1e-3, "sgd": 0.01}
logger = logging.getLogger("apiary")

# Each flag's type, default and help. A type in brackets takes a list.
FLAGS: dict[str, tuple[Any, Any, str]] = {
    "num_experts": (int, None, "how many experts to serve; default 1"),
    "expert_pattern": (str, None, "draws their uids, as in ffn.[0:16].[0:16], passing over those that the swarm has"),
    "expert_uids": ([str], None, "their uids, in place of those two"),
    "expert_cls": (str, "ffn", "ffn, transformer, det_dropout, nop, nop_delay, or a class of --custom_module_path"),
    "custom_module_path": (str, None, "a Python file with classes under Apiary's or hivemind's register_expert_class"),
    "hidden_dim": (int, 1024, "what the class's constructor gets"),
    "weights": (str, None, "without a checkpoint: a safetensors file, a model's folder, or one of UID.safetensors"),
    "seed": (int, None, "of the first weights"),
    "device": (str, None, "cpu, cuda or cuda:N; by default a GPU if PyTorch finds one"),
    "optimizer": (str.lower, "adam", "adam, sgd or none"),
    "learning_rate": (float, None, "default 0.001 for adam, and 0.01 for sgd"),
    "scheduler": (str.lower, "none", "none, or linear with the next two"),
    "num_warmup_steps": (int, None, "over which the rate rises from 0"),
    "num_training_steps": (int, None, "at which it has fallen to 0"),
    "clip_grad_norm": (float, None, "the largest norm of an expert's gradients"),
    "compression": (str, "none", "the codec of the inputs and their gradients, such as FLOAT16"),
    "min_batch_size": (int, 1, "a smaller batch waits up to 1 s for more"),
    "max_batch_size": (int, 16384, "a larger request is refused"),
    "memory_limit": (int, None, "the bytes of waiting requests; default 1 GiB"),
    "num_handlers": (int, None, "at most this many I/O threads"),
    "checkpoint_dir": (str, None, "saves there every update_period and at the end, and resumes from there"),
    "keep_checkpoints": (int, 3, "for each expert"),
    "update_period": (float, 30, "seconds between declarations in the DHT"),
    "expiration": (float, None, "of those; default two periods"),
    "stats_report_interval": (float, 60, "seconds between lines on the throughput"),
    "initial_peers": ([str], None, "the addresses to join through; without any it starts a swarm"),
    "host_maddrs": ([str], None, "where to listen; default /ip4/127.0.0.1/tcp/0, which only this machine reaches"),
    "announce_maddrs": ([str], None, "the addresses to give others in place of those"),
    "identity_path": (str, None, "a key file that keeps its peer id across restarts"),
    "allow_peers": (str, None, "a file of the only peer ids to talk to"),
    "security": (str, "noise", "or none, which skips encryption with peers that allow that too"),
    "trusted_relays": ([str], None, "the relays to serve through, if nobody can dial this machine"),
    "force_reachability": (str, None, "public or private, in place of finding that out"),
}
SWITCHES = {
    "increase_file_limit": "take the hard limit of open files",
    "use_auto_relay": "if nobody can dial this machine, serve through relays of the swarm",
    "no_relay": "never dial a peer through its relay",
    "no_listen": "open no port, and serve only through relays",
    "nat_port_map": "ask the router to forward its port",
    "relay_service": "be a relay for others",
}


def _drop_unset(entries: dict[str, Any]) -> dict[str, Any]:
    """Reads a config file's values as `real server` does. A template leaves one empty where its variable is unset."""
    kept: dict[str, Any] = {}
    for name, value in entries.items():
        if value == "" and name == "initial_peers":
            kept[name] = []
        elif value == "" and name != "allow_peers":
            logger.warning("%s is empty in the config file, so it keeps its default", name)
        elif value not in ("null", "~", []):
            kept[name] = value
    return kept


def parse(words: list[str] | None) -> dict[str, Any]:
    import configargparse

    class ConfigParser(configargparse.DefaultConfigFileParser):  # type: ignore[misc]
        def parse(self, stream: IO[str]) -> dict[str, Any]:
            return _drop_unset(super().parse(stream))

    parser = configargparse.ArgParser(
        prog="apiary-server",
        description=DESCRIPTION,
        epilog=EXAMPLE,
        default_config_files=["config.yml"],
        config_file_open_func=functools.partial(open, encoding="utf-8-sig"),
        config_file_parser_class=ConfigParser,
        add_config_file_help=False,
    )
    # argparse's own ignores a failed write.
    parser.print_help = lambda: print(parser.format_help(), end="", flush=True)
    parser.add_argument("-c", "--config", is_config_file=True, help="a file of these flags; default config.yml")
    for name, (kind, default, help_text) in FLAGS.items():
        shape = {"type": kind[0], "nargs": "*"} if isinstance(kind, list) else {"type": kind}
        parser.add_argument(
            f"--{name}", default=default, help=help_text + (f" ({default})" if default else ""), **shape
        )
    for name, help_text in SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=help_text)
    options = dict(vars(parser.parse_args(words)))
    if options["optimizer"] not in (*LEARNING_RATES, "none"):
        parser.error(f"--optimizer is adam, sgd or none, and not {options['optimizer']}")
    del options["config"]
    for name in ("initial_peers", "host_maddrs", "announce_maddrs", "trusted_relays"):
        if options[name] == []:  # the flag had no value, which the DHT then warns of
            options[name] = ""
    options["use_relay"] = not options.pop("no_relay")
    return options


def create(options: dict[str, Any]) -> Any:
    import torch

    if options.pop("increase_file_limit"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if (seed := options.pop("seed")) is not None:
        torch.manual_seed(seed)
    kind, rate = options.pop("optimizer"), options.pop("learning_rate")
    classes = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
    optim_cls = (
        None if kind == "none" else functools.partial(classes[kind], lr=LEARNING_RATES[kind] if rate is None else rate)
    )
    return apiary.Server.create(**options, optim_cls=optim_cls)


def serve(server: Any) -> None:
    """The first signal lets the requests in hand finish, and the second ends that wait. Either way it saves."""
    grace_times_s = iter([60])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop(next(grace_times_s, 0)))
    try:
        with contextlib.suppress(apiary.ApiaryError):  # a signal has come first
            server.run_in_background()
            uids = list(server.module_backends)
            logger.info("serving %s%s", ", ".join(uids[:16]), " and more" if len(uids) > 16 else "")
            print("ready", *server.dht.get_visible_maddrs(), flush=True)
        server.join()
    finally:
        server.shutdown()


def main(words: list[str] | None = None) -> int:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logger.setLevel(logging.INFO)
    try:
        serve(create(parse(words)))
    except ModuleNotFoundError as error:
        if error.name not in ("configargparse", "numpy", "safetensors", "torch"):
            raise  # the user's file needs it, and the traceback says where
        print(f"error: apiary-server needs {error.name}; install Apiary with its extra [torch]", file=sys.stderr)
        return USAGE_ERROR
    except (ValueError, OSError, apiary.ApiaryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILURE if isinstance(error, apiary.ApiaryError) else USAGE_ERROR
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
