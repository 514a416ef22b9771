// The subcommands of `real` that run no scenario. Each takes the arguments after its name, and returns the exit status.
#pragma once

int calibrate_main(char **arguments);
int survey_main(char **arguments);
int dht_peer_main(char **arguments);
int dht_id_main(char **words);
int dht_get_main(char **arguments);
int dht_put_main(char **arguments);
int average_main(char **arguments);
int server_main(char **arguments);
int train_main(char **arguments);
