# bash completion for sim, real and results. The flags come from each command's --help, so they are never out of date.

_apiary() {
    local program=${COMP_WORDS[0]} typed=${COMP_WORDS[COMP_CWORD]} flag=${COMP_WORDS[COMP_CWORD - 1]} choices='' i
    local topic=()  # the subcommand, preset or scenario, which decide what --help prints
    for ((i = 1; i < COMP_CWORD; i++)); do
        if [[ ${COMP_WORDS[i - 1]} == --@(preset|scenario) ]]; then
            topic+=("${COMP_WORDS[@]:i-1:2}")
        elif ((i <= 2 && i == ${#topic[@]} + 1)) && [[ ${COMP_WORDS[i]} != -* ]]; then
            topic+=("${COMP_WORDS[i]}")
        fi
    done
    case $flag in
    --preset) choices=$("$program" --list | cut --delimiter ' ' --fields 1) ;;
    --device) choices='auto cpu cuda' ;;
    --security) choices='noise none' ;;
    --io_threads | --io-threads) choices='auto' ;;
    --backend) choices='sim real' ;;
    --status) choices='ok failed interrupted' ;;
    --atomic) choices='auto true false' ;;
    --plan) choices='auto flat trees' ;;
    --compression | --small[_-]compression) choices='none float16 meanstd_16bit uniform_8bit quantile_8bit blockwise_8bit' ;;
    *)
        local name=${program##*/} help
        help=$("$program" "${topic[@]}" --help 2>/dev/null)
        if [[ $typed == -* ]]; then
            choices=$(grep --only-matching --extended-regexp -- '--[a-z][a-z0-9_-]+' <<<"$help")
        elif [[ $flag != -* ]]; then
            choices=$(grep --only-matching --perl-regexp "(^  |\`)$name ${topic[*]}${topic:+ }\K[a-z]+\b" <<<"$help")
        fi
        ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$typed" | sort --unique)
}

complete -o default -F _apiary sim real results
