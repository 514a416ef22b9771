#include "cli/real/server/prometheus.h"

#include "base/units.h"
#include "net/real/addresses/multiaddr.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/http.h>

#define REQUEST_MAX_BYTES 8192
#define REQUEST_TIMEOUT_S 10

static void answer(struct evhttp_request *request, void *context)
{
    struct prometheus *endpoint = context;
    struct buffer text = {0};
    endpoint->write(endpoint, &text);
    evbuffer_add(evhttp_request_get_output_buffer(request), text.data, text.size);
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", "text/plain; version=0.0.4");
    evhttp_send_reply(request, HTTP_OK, "OK", NULL);
    buffer_free(&text);
}

bool prometheus_open(struct prometheus *endpoint, struct event_base *events, const char *host, unsigned port,
                     struct error *error)
{
    endpoint->http = evhttp_new(events);
    struct evhttp_bound_socket *bound =
        endpoint->http ? evhttp_bind_socket_with_handle(endpoint->http, host, (uint16_t)port) : NULL;
    union socket_address local;
    socklen_t size = sizeof local;
    struct multiaddr address;
    if (!bound || getsockname(evhttp_bound_socket_get_fd(bound), &local.any, &size) != 0 ||
        !multiaddr_from_socket(&address, &local.any))
        return FAIL(error, "cannot serve metrics at %s, port %u: %s", host, port, strerror(errno));
    endpoint->port = address.port;
    evhttp_set_allowed_methods(endpoint->http, EVHTTP_REQ_GET);
    evhttp_set_max_headers_size(endpoint->http, REQUEST_MAX_BYTES);
    evhttp_set_max_body_size(endpoint->http, 0);
    evhttp_set_timeout(endpoint->http, REQUEST_TIMEOUT_S);
    evhttp_set_cb(endpoint->http, "/metrics", answer, endpoint);
    return true;
}

void prometheus_close(struct prometheus *endpoint)
{
    if (endpoint->http)
        evhttp_free(endpoint->http);
}

void prometheus_add(struct buffer *text, const char *name, const char *help, double value)
{
    const char *ending = strrchr(name, '_');
    buffer_print(text, "# HELP %s %s\n# TYPE %s %s\n%s %s\n", name, help, name,
                 ending && strcmp(ending, "_total") == 0 ? "counter" : "gauge", name, format_exactly(value).text);
}
