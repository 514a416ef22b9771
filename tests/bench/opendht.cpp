// The dht_32peers workload on OpenDHT: the same numbers of peers, records and records at a time.
#include <opendht.h>

#include <chrono>
#include <cstdio>
#include <future>
#include <thread>

namespace
{

constexpr int PEERS = 32, BATCHES = 8, EXPERTS_PER_BATCH = 32, RECORDS_PER_EXPERT = 3;

using Done = std::function<void(bool)>;

dht::InfoHash key_of(int batch, int record)
{
    return dht::InfoHash::get("expert." + std::to_string(batch) + "." + std::to_string(record));
}

// Starts each batch's operations together, and gives the seconds for each operation and the share that succeeded.
std::pair<double, double> time_batches(int per_batch, const std::function<void(dht::InfoHash, Done)> &start)
{
    int successes = 0;
    auto started = std::chrono::steady_clock::now();
    for (int batch = 0; batch < BATCHES; batch++) {
        std::vector<std::future<bool>> outcomes;
        for (int record = 0; record < per_batch; record++) {
            auto outcome = std::make_shared<std::promise<bool>>();
            outcomes.push_back(outcome->get_future());
            start(key_of(batch, record), [outcome](bool succeeded) { outcome->set_value(succeeded); });
        }
        for (auto &outcome : outcomes)
            successes += outcome.get();
    }
    std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
    return {took.count() / (BATCHES * per_batch), static_cast<double>(successes) / (BATCHES * per_batch)};
}

} // namespace

int main()
{
    std::vector<dht::DhtRunner> peers(PEERS);
    for (int i = 0; i < PEERS; i++) {
        dht::DhtRunner::Config config;
        config.threaded = true;
        config.bind4 = dht::SockAddr::resolve("127.0.0.1", "0").at(0);
        // Its limits for one address would take the whole swarm for one flooding peer.
        config.dht_config.node_config.max_req_per_sec = -1;
        config.dht_config.node_config.max_peer_req_per_sec = -1;
        peers[i].run(config, {});
        if (i > 0)
            peers[i].bootstrap("127.0.0.1", std::to_string(peers[i / 2].getBoundPort()));
    }
    std::this_thread::sleep_for(std::chrono::seconds(5)); // it fills its tables in the background
    auto stores = time_batches(EXPERTS_PER_BATCH * RECORDS_PER_EXPERT, [&](dht::InfoHash key, const Done &done) {
        peers[PEERS - 2].put(key, dht::Value(dht::Blob(54, 'x')), done);
    });
    // As in hivemind, a get ends with the first value.
    auto gets = time_batches(EXPERTS_PER_BATCH, [&](dht::InfoHash key, const Done &done) {
        auto found = std::make_shared<bool>(false);
        peers[PEERS - 1].get(
            key,
            [=](const std::shared_ptr<dht::Value> &) {
                if (!std::exchange(*found, true))
                    done(true);
                return false;
            },
            [=](bool) {
                if (!*found)
                    done(false);
            });
    });
    std::printf(
        "{\"mean_store_time_s\": %g, \"store_success_rate\": %g, \"mean_get_time_s\": %g, \"get_success_rate\": %g}\n",
        stores.first, stores.second, gets.first, gets.second);
    for (auto &peer : peers)
        peer.join();
}
