// What the machines of a survey say to each other. The first machine leads, and every machine is a member.
//
//   handler        served by   what travels
//   -------        ---------   ------------
//   SURVEY_HELLO   the leader  a call: the member's name, rank, addresses and machine
//   SURVEY_ORDERS  the leader  a stream: orders one way, an answer to each the other, and keepalives both ways
//   SURVEY_PING    everybody   an empty call
//   SURVEY_SINK    everybody   a stream of filler from the caller
//   SURVEY_SOURCE  everybody   a stream of filler to the caller
//
//   order        its fields                                      its answer, unless that is an "error"
//   -----        ----------                                      -------------------------------------
//   roster       "machines": each one's id and addresses
//   calibrate    "seconds"                                       "profile"
//   ping                                                         "round_trips", with null for a machine not dialed
//   flow         "partners", "pulls", "seconds", "bytes", "rtt"  "rate", and the "bytes" that were moved
//   roll_call
//   end                                                          none: the member exits
//
// Hellos, orders and answers are JSON objects. An answer repeats its order's "number".
#pragma once

#include "base/json.h"
#include "net/world.h"

#define SURVEY_HELLO "apiary.survey.1.hello"
#define SURVEY_ORDERS "apiary.survey.1.orders"
#define SURVEY_PING "apiary.survey.1.ping"
#define SURVEY_SINK "apiary.survey.1.sink"
#define SURVEY_SOURCE "apiary.survey.1.source"

#define SURVEY_MACHINES_MAX 128
#define SURVEY_PARTNERS_MAX 8
#define SURVEY_CONNECTIONS_MAX 32
// The most that an order may give for any time, and for its bytes.
#define SURVEY_SECONDS_MAX 3600
#define SURVEY_BYTES_MAX 1e12
#define SURVEY_CREDIT_BYTES MIB

// Both take over the reference to the message.
struct payload *survey_pack(json_t *message);
void survey_send(struct world *world, handle stream, json_t *message);
void survey_send_keepalive(struct world *world, handle stream);
int64_t survey_keepalive_period_ns(int64_t silence_ns);
// Returns NULL for a keepalive, and for anything else that is not JSON.
json_t *survey_unpack(const struct payload *payload);
// Returns NAN unless the value is a number within the range.
double survey_number(const json_t *value, double least, double most);
// Returns an address list as text.
json_t *survey_addresses_text(struct span addresses);
