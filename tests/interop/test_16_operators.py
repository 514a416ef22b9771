"""What operators run into, in the Python package and apiary-server."""

import os

import apiary

SMALL = {"expert_uids": ["e.0"], "hidden_dim": 8}


def test_a_forked_child_keeps_neither_the_port_nor_the_folder_of_a_server(tmp_path):
    (started, starting), (lifeline, held) = os.pipe(), os.pipe()
    with apiary.Server.create(**SMALL, checkpoint_dir=tmp_path) as server:
        address = server.dht.get_visible_maddrs()[0].split("/p2p/")[0]
        if (child := os.fork()) == 0:
            os.close(held)
            os.write(starting, b"!")
            os._exit(len(os.read(lifeline, 1)))
        os.read(started, 1)
    try:
        apiary.Server.create(**SMALL, checkpoint_dir=tmp_path, host_maddrs=[address]).shutdown()
    finally:
        for descriptor in (started, starting, lifeline, held):
            os.close(descriptor)
        os.waitpid(child, 0)
