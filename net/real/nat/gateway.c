#include "net/real/nat/gateway.h"

#include "base/memory.h"

#include <arpa/inet.h>
#include <miniupnpc/miniupnpc.h>
#include <miniupnpc/upnpcommands.h>
#include <miniupnpc/upnperrors.h>
#include <natpmp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

// A peer that is killed leaves its mapping behind for this long.
#define LEASE_S 120
// libnatpmp repeats a request after 250 and 750 ms, and would go on for two minutes.
#define NAT_PMP_POLLS 20
#define NAT_PMP_POLL_MS 50
#define UPNP_DISCOVERY_MS 2000
#define SSDP_TTL 2
#define UPNP_PORT_IS_TAKEN 718
#define UPNP_ONLY_PERMANENT_LEASES 725
#define UPNP_PORTS_TRIED 4
#define FIRST_FREE_PORT 1024

struct upnp_router {
    struct UPNPUrls urls;
    struct IGDdatas description;
    char own_host[INET6_ADDRSTRLEN];
};

struct port_text {
    char text[12];
};

static struct port_text text_of(unsigned number)
{
    struct port_text port;
    snprintf(port.text, sizeof port.text, "%u", number);
    return port;
}

// Returns 0, or libnatpmp's error. `sent` is the result of sending the request.
static int await_nat_pmp(natpmp_t *client, int sent, int type, natpmpresp_t *response)
{
    int result = sent < 0 ? sent : NATPMP_TRYAGAIN;
    for (int i = 0; i < NAT_PMP_POLLS && result == NATPMP_TRYAGAIN; i++) {
        poll(&(struct pollfd){client->s, POLLIN}, 1, NAT_PMP_POLL_MS);
        result = readnatpmpresponseorretry(client, response);
    }
    return result == 0 && response->type != type ? NATPMP_ERR_UNSUPPORTEDOPCODE : result;
}

// A lease of 0 removes the mapping. Returns 0, or libnatpmp's error.
static int request_by_nat_pmp(struct gateway_mapping *mapping, uint32_t lease_s)
{
    natpmp_t client;
    natpmpresp_t host = {0}, port = {0};
    uint16_t wanted_port = lease_s == 0 ? 0 : mapping->outside.port ? mapping->outside.port : mapping->inside_port;
    int result = initnatpmp(&client, 0, 0);
    if (result == 0 && lease_s)
        result = await_nat_pmp(&client, sendpublicaddressrequest(&client), NATPMP_RESPTYPE_PUBLICADDRESS, &host);
    if (result == 0)
        result = await_nat_pmp(
            &client,
            sendnewportmappingrequest(&client, NATPMP_PROTOCOL_TCP, mapping->inside_port, wanted_port, lease_s),
            NATPMP_RESPTYPE_TCPPORTMAPPING, &port);
    if (client.s > 0)
        closenatpmp(&client);
    if (result != 0)
        return result;
    mapping->outside = (struct multiaddr){HOST_IP4, port.pnu.newportmapping.mappedpublicport};
    memcpy(mapping->outside.host, &host.pnu.publicaddress.addr, sizeof(struct in_addr));
    mapping->lease_s = MIN(port.pnu.newportmapping.lifetime, LEASE_S);
    return 0;
}

static void forget_router(struct gateway_mapping *mapping)
{
    if (mapping->router)
        FreeUPNPUrls(&mapping->router->urls);
    free(mapping->router);
    mapping->router = NULL;
}

static bool find_router(struct gateway_mapping *mapping)
{
    int ignored;
    // An empty path keeps it from asking a local minissdpd.
    struct UPNPDev *devices = upnpDiscover(UPNP_DISCOVERY_MS, NULL, "", UPNP_LOCAL_PORT_ANY, 0, SSDP_TTL, &ignored);
    struct upnp_router *router = mapping->router = NEW(struct upnp_router);
    // The results from 1 to LAST_ROUTER are routers. Those above 1 have a private address outside, or none.
#if MINIUPNPC_API_VERSION >= 18
    enum {
        LAST_ROUTER = 3
    };
    int found = UPNP_GetValidIGD(devices, &router->urls, &router->description, router->own_host,
                                 sizeof router->own_host, NULL, 0);
#else
    enum {
        LAST_ROUTER = 2
    };
    int found =
        UPNP_GetValidIGD(devices, &router->urls, &router->description, router->own_host, sizeof router->own_host);
#endif
    freeUPNPDevlist(devices);
    return found >= 1 && found <= LAST_ROUTER;
}

static int add_by_upnp(const struct gateway_mapping *mapping, unsigned lease_s)
{
    const struct upnp_router *router = mapping->router;
    return UPNP_AddPortMapping(router->urls.controlURL, router->description.first.servicetype,
                               text_of(mapping->outside.port).text, text_of(mapping->inside_port).text,
                               router->own_host, "Apiary", "TCP", NULL, text_of(lease_s).text);
}

static bool map_by_upnp(struct gateway_mapping *mapping, struct error *error)
{
    if (!mapping->router && !find_router(mapping))
        return FAIL(error, "no router answers");
    const struct upnp_router *router = mapping->router;
    char host[INET6_ADDRSTRLEN] = "";
    uint16_t port = mapping->outside.port ? mapping->outside.port : mapping->inside_port;
    mapping->outside = (struct multiaddr){HOST_IP4, port};
    mapping->lease_s = LEASE_S;
    if (UPNP_GetExternalIPAddress(router->urls.controlURL, router->description.first.servicetype, host) != 0 ||
        inet_pton(AF_INET, host, mapping->outside.host) != 1 || multiaddr_is_wildcard(&mapping->outside))
        return FAIL(error, "the router has no outside address");
    int result = add_by_upnp(mapping, LEASE_S);
    for (int i = 1; result == UPNP_PORT_IS_TAKEN && i < UPNP_PORTS_TRIED; i++) {
        mapping->outside.port = mapping->outside.port == UINT16_MAX ? FIRST_FREE_PORT : mapping->outside.port + 1;
        result = add_by_upnp(mapping, LEASE_S);
    }
    if (result == UPNP_ONLY_PERMANENT_LEASES)
        result = add_by_upnp(mapping, 0);
    const char *cause = strupnperror(result);
    return result == 0 || FAIL(error, "the router refuses, with %d (%s)", result, cause ? cause : "unknown");
}

bool gateway_map(struct gateway_mapping *mapping, struct error *error)
{
    int result = mapping->state == MAPPED_BY_UPNP ? NATPMP_TRYAGAIN : request_by_nat_pmp(mapping, LEASE_S);
    mapping->state = result == 0 ? MAPPED_BY_NAT_PMP : map_by_upnp(mapping, error) ? MAPPED_BY_UPNP : NOT_MAPPED;
    if (mapping->state != NOT_MAPPED)
        return true;
    forget_router(mapping);
    bool has_refused = result <= NATPMP_ERR_UNDEFINEDERROR && result != NATPMP_TRYAGAIN;
    return FAIL_WITHIN(error, "by NAT-PMP %s, and by UPnP", has_refused ? "the router refuses" : "no router answers");
}

void gateway_unmap(struct gateway_mapping *mapping)
{
    if (mapping->state == MAPPED_BY_NAT_PMP)
        request_by_nat_pmp(mapping, 0);
    else if (mapping->state == MAPPED_BY_UPNP)
        UPNP_DeletePortMapping(mapping->router->urls.controlURL, mapping->router->description.first.servicetype,
                               text_of(mapping->outside.port).text, "TCP", NULL);
    forget_router(mapping);
    mapping->state = NOT_MAPPED;
}
