// The server side of the DHT: hivemind's DHTProtocol.rpc_ping, rpc_store and rpc_find. The context of each handler is
// the `struct dht`.
#pragma once

#include "net/world.h"

handler_fn handle_ping, handle_store, handle_find;
