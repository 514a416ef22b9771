// Tests access control on live peers: --allow_peers, and the safe defaults.
#include "net/real/addresses/peer_list.h"
#include "tests/support/shell.h"

TestSuite(access, .init = shell_enter, .fini = shell_leave);

// `start NAME ARGUMENTS...` starts `real` and waits for it; its addresses are then in the file NAME.
#define PEERS                                                                                                          \
    "set -e; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"                                                  \
    "start() { real \"${@:2}\" >$1.out 2>$1.log &\n"                                                                   \
    "  until grep -qs ^ready $1.out; do kill -0 $! || { cat $1.log >&2; exit 1; }; sleep 0.02; done\n"                 \
    "  cut -d' ' -f2- $1.out >$1; }\n"

Test(access, only_listed_peers_train_an_expert_and_the_others_are_told_why)
{
    struct shell_result result =
        shell(PEERS "real dht id --identity_path friend.id >allowed\n"
                    "start s server --device cpu --hidden_dim 16 --allow_peers allowed --stats_report_interval 50ms\n"
                    "train() { real train --grid_size 1 --num_steps 3 --initial_peers \"$@\"; }\n"
                    "train $(cat s) --identity_path friend.id >/dev/null\n"
                    "train $(cat s) || echo $?; train 127.0.0.1:$(cut -d/ -f5 s) || echo $?\n"
                    "until grep -q '^.*refused 12D3.*not in --allow_peers' s.log; do sleep 0.02; done");
    cr_assert(result.status == 0 && strcmp(result.output, "1\n1\n") == 0, "%s%s", result.output, result.errors);
    expect_contains(result.errors, "this peer's id is not in the other's --allow_peers");
}

Test(access, a_peer_with_a_list_does_not_talk_to_an_unlisted_one_that_it_dials)
{
    expect_refusal(1,
                   PEERS "start open dht; start other dht\n"
                         "real dht get key --allow_peers other.out --join_timeout 0.2 --initial_peers $(cat open)",
                   "its id is not in --allow_peers");
}

Test(access, a_list_needs_proven_ids_and_valid_lines)
{
    write_file("bad", "# the lab\n\nalice\n");
    write_file("empty", "# nobody yet\n");
    expect_refusal(2, "real dht --allow_peers bad", "bad:3: \"alice\" is neither a peer id");
    expect_refusal(2, "real server --device cpu --allow_peers empty", "lists no peer");
    expect_refusal(2, "real dht --allow_peers missing", "missing");
    expect_refusal(2, "real dht --allow_peers empty --security none", "any peer could claim a listed id");
}

Test(access, a_list_is_read_as_people_write_it)
{
    struct peer_id ids[6];
    struct peer_id_text texts[6];
    for (uint8_t i = 0; i < 6; i++) {
        ids[i] = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){(uint8_t)(9 - i)});
        texts[i] = peer_id_to_text(&ids[i]);
    }
    write_file("list",
               arena_print(&test_arena,
                           "\xef\xbb\xbf%s\r\n  %s  # the second\r/dns4/example.org/tcp/1/p2p/%s\n"
                           "[\"%s\", '/p2p/%s']\n#%s",
                           texts[0].text, texts[1].text, texts[2].text, texts[3].text, texts[4].text, texts[5].text));
    struct peer_list list = {0};
    struct error error;
    cr_assert(peer_list_read(&list, "list", &error), "%s", error.message);
    for (size_t i = 0; i < 6; i++)
        cr_expect_eq(peer_list_has(&list, &ids[i]), i < 5, "%zu", i);
    peer_list_free(&list);
}

Test(access, by_default_a_peer_listens_on_loopback_and_refuses_plaintext)
{
    const char *output = shell_output(
        PEERS "start d dht; start s server --device cpu --hidden_dim 8; cat d s | tr ' ' '\\n' | cut -d/ -f3\n"
              "exec 3<>/dev/tcp/127.0.0.1/$(cut -d/ -f5 s)\n"
              "printf '\\x13/multistream/1.0.0\\n\\x11/plaintext/2.0.0\\n' >&3; head -n 2 <&3 | cut -c 2-");
    cr_assert_str_eq(output, "127.0.0.1\n127.0.0.1\n/multistream/1.0.0\nna\n");
}
