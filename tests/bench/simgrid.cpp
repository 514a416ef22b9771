// The dht workload on SimGrid: peers join a Kademlia network, store records and get them again. It prints its metrics
// as JSON. Messages are structs that are never encoded, and nothing has a timeout, so it does less for each than
// Apiary.
#include <simgrid/s4u.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <set>

namespace s4u = simgrid::s4u;

// These are Apiary's defaults.
constexpr size_t BUCKET_SIZE = 20, PARALLEL_CALLS = 4, REPLICAS = 5;
constexpr double LINK_BYTES_PER_S = 10e9 / 8, ROUND_TRIP_S = 1e-3;
constexpr size_t HEADER_BYTES = 150, CONTACT_BYTES = 70;

struct Peer;

enum class Kind {
    JOIN,
    PUT,
    GET, // up to here, they are the driver's commands
    FIND,
    FOUND,
    STORE,
    STORED
};

struct Message {
    Kind kind;
    Peer *from;
    uint64_t key;
    std::vector<Peer *> nearest;
    bool has_value;
};

struct Totals {
    size_t messages, values_found;
    s4u::SemaphorePtr free_places;
};

struct Candidate {
    Peer *peer;
    bool is_asked;
};

struct Peer {
    uint64_t id;
    s4u::Mailbox *mailbox;
    Totals *totals;
    std::array<std::vector<Peer *>, 64> buckets;
    std::set<uint64_t> records;

    // Of the one command that it is carrying out.
    Kind command;
    uint64_t target;
    std::vector<Candidate> candidates;
    size_t pending_calls;
    bool has_found;

    void send(Peer *to, Message message)
    {
        size_t bytes = HEADER_BYTES + CONTACT_BYTES * message.nearest.size();
        totals->messages++;
        to->mailbox->put_init(new Message(std::move(message)), bytes)->detach();
    }

    void learn(Peer *other)
    {
        std::vector<Peer *> &bucket = buckets[__builtin_clzll(id ^ other->id)];
        if (bucket.size() < BUCKET_SIZE && std::find(bucket.begin(), bucket.end(), other) == bucket.end())
            bucket.push_back(other);
    }

    std::vector<Peer *> nearest_to(uint64_t key) const
    {
        std::vector<Peer *> all;
        for (const std::vector<Peer *> &bucket : buckets)
            all.insert(all.end(), bucket.begin(), bucket.end());
        auto end = all.begin() + std::min(all.size(), BUCKET_SIZE);
        std::partial_sort(all.begin(), end, all.end(),
                          [key](Peer *a, Peer *b) { return (a->id ^ key) < (b->id ^ key); });
        all.erase(end, all.end());
        return all;
    }

    void offer(const std::vector<Peer *> &peers)
    {
        for (Peer *peer : peers) {
            auto place = std::find_if(candidates.begin(), candidates.end(), [&](const Candidate &each) {
                return (each.peer->id ^ target) >= (peer->id ^ target);
            });
            if (peer != this && (place == candidates.end() || place->peer != peer))
                candidates.insert(place, {peer, false});
        }
        candidates.resize(std::min(candidates.size(), BUCKET_SIZE));
    }

    void advance()
    {
        for (Candidate &each : candidates) {
            if (each.is_asked || has_found || pending_calls == PARALLEL_CALLS)
                continue;
            each.is_asked = true;
            pending_calls++;
            send(each.peer, {Kind::FIND, this, target});
        }
        if (pending_calls > 0)
            return;
        totals->values_found += has_found;
        for (; command == Kind::PUT && pending_calls < std::min(REPLICAS, candidates.size()); pending_calls++)
            send(candidates[pending_calls].peer, {Kind::STORE, this, target});
        if (pending_calls == 0)
            totals->free_places->release();
    }

    void handle(const Message &message)
    {
        if (message.from)
            learn(message.from);
        if (message.kind <= Kind::GET) {
            command = message.kind;
            target = message.key;
            has_found = false;
            candidates.clear();
            offer(nearest_to(target));
            advance();
        } else if (message.kind == Kind::FIND) {
            send(message.from,
                 {Kind::FOUND, this, message.key, nearest_to(message.key), records.count(message.key) > 0});
        } else if (message.kind == Kind::FOUND) {
            pending_calls--;
            has_found |= command == Kind::GET && message.has_value;
            offer(message.nearest);
            advance();
        } else if (message.kind == Kind::STORE) {
            records.insert(message.key);
            send(message.from, {Kind::STORED, this});
        } else if (--pending_calls == 0) {
            totals->free_places->release();
        }
    }
};

static void drive(std::vector<Peer> &peers, size_t concurrency, size_t record_count, Totals &totals)
{
    std::mt19937_64 random(2);
    auto command = [&](Peer &peer, Message message) {
        totals.free_places->acquire();
        peer.mailbox->put_init(new Message(message), 0)->detach();
    };
    for (size_t i = 1; i < peers.size(); i++)
        command(peers[i], {Kind::JOIN, &peers[i > concurrency ? random() % (i - concurrency) : 0], peers[i].id});
    // This leaves one place, so that stores and gets go one at a time.
    for (size_t i = 1; i < concurrency; i++)
        totals.free_places->acquire();
    for (Kind kind : {Kind::PUT, Kind::GET}) {
        std::mt19937_64 keys(3);
        for (size_t i = 0; i < record_count; i++)
            command(peers[random() % peers.size()], {kind, nullptr, keys()});
    }
    totals.free_places->acquire();
}

// Each host has an uplink and a downlink of its own, as in Apiary's default network.
static std::vector<s4u::Host *> create_hosts(size_t count)
{
    s4u::NetZone *zone = s4u::create_star_zone("swarm");
    std::vector<s4u::Host *> hosts;
    for (size_t i = 0; i < count; i++) {
        s4u::Host *host = zone->create_host("host" + std::to_string(i), 1e9)->seal();
        const s4u::Link *link = zone->create_split_duplex_link("link" + std::to_string(i), LINK_BYTES_PER_S)
                                    ->set_latency(ROUND_TRIP_S / 4)
                                    ->seal();
        zone->add_route(host->get_netpoint(), nullptr, nullptr, nullptr, {{link, s4u::LinkInRoute::Direction::UP}},
                        true);
        hosts.push_back(host);
    }
    zone->seal();
    return hosts;
}

int main(int argc, char **argv)
{
    auto start = std::chrono::steady_clock::now();
    s4u::Engine engine(&argc, argv);
    size_t peer_count = argc == 4 ? atol(argv[1]) : 0, concurrency = argc == 4 ? atol(argv[2]) : 0;
    size_t record_count = argc == 4 ? atol(argv[3]) : 0;
    if (peer_count < 2 || concurrency < 1 || record_count < 1) {
        fprintf(stderr, "usage: bench_simgrid PEERS JOIN_CONCURRENCY RECORDS\n");
        return 2;
    }
    std::vector<s4u::Host *> hosts = create_hosts(peer_count + 1);
    Totals totals = {0, 0, s4u::Semaphore::create(concurrency)};
    std::vector<Peer> peers(peer_count);
    std::mt19937_64 ids(1);
    for (size_t i = 0; i < peer_count; i++) {
        Peer &peer = peers[i] = {ids(), s4u::Mailbox::by_name(hosts[i]->get_name()), &totals};
        s4u::ActorPtr actor = s4u::Actor::create("peer", hosts[i], [&peer] {
            for (;;)
                peer.handle(*peer.mailbox->get_unique<Message>());
        });
        actor->daemonize();
        peer.mailbox->set_receiver(actor); // messages then travel before they are asked for, as on a socket
    }
    s4u::Actor::create("driver", hosts.back(), [&] { drive(peers, concurrency, record_count, totals); });
    engine.run();
    double wall_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    printf("{\"messages_per_s\": %g, \"wall_time_s\": %g, \"get_success_rate\": %g}\n", totals.messages / wall_s,
           wall_s, (double)totals.values_found / record_count);
    return 0;
}
