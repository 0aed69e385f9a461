"""`peerage generate` and `complete`."""

import peerage


def test_generate_is_deterministic_for_a_seed_and_matches_complete(cli, trained_run):
    output, same_seed_output, other_seed_output = (
        cli("generate", trained_run, "--prompt", "my 鳥", "--seed", seed) for seed in (1, 1, 2)
    )
    assert output == same_seed_output != other_seed_output
    completion = peerage.load(trained_run).complete("my 鳥", seed=1, temperature=0.8, top_p=0.95)
    assert output == f"my 鳥{completion}\n"


def test_a_prompt_that_ends_in_a_replacement_character_is_not_repeated(trained_run):
    assert "zzz" not in peerage.load(trained_run).complete("zzz\ufffd", 5, seed=0)


def test_generate_escapes_terminal_control_characters(cli, trained_run):
    output = cli("generate", trained_run, "--prompt", "\x1b[2J[bold]", "--max-new-tokens", 0)
    assert output == "\\x1b[2J[bold]\n"


def test_batched_generation_matches_generating_each_prompt_separately(cli, trained_run):
    prompts = ["my 鳥 sees forty", "", "the"]
    flags = ["--temperature", 0, "--max-new-tokens", 12, "--device", "cpu"]
    separate_outputs = [cli("generate", trained_run, "--prompt", prompt, *flags) for prompt in prompts]
    prompt_flags = (argument for prompt in prompts for argument in ("--prompt", prompt))
    assert cli("generate", trained_run, *prompt_flags, *flags) == f"{'-' * 40}\n".join(separate_outputs)
