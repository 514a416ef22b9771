// The server of AutoNAT v1: it dials an asker on a new connection, and says whether that worked.
//
// It dials only the host that the request came from, at up to 4 of the ports that the asker lists, so it cannot be
// aimed at anybody else. It refuses a request that came through a relay. It serves 4 requests of one peer in a minute,
// and 256 in all. Unlike a stock server, it also serves private networks, and reports a failure after 3 s.
#pragma once

#include "net/world.h"

struct autonat_service;

struct autonat_service *autonat_service_create(struct world *world);
// A peer that cannot be dialed itself is no judge of others. The service starts switched off.
void autonat_service_switch(struct autonat_service *service, bool is_on);
// Call it after the peer has stopped.
void autonat_service_free(struct autonat_service *service);
