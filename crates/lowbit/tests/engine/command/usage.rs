//! Arguments that are invalid for every model.

use lowbit::Isa;

use super::{CommandExt, build_command};
use crate::fixtures::get_fixture_path;

#[test]
fn bad_usage_has_status_2_and_names_the_argument() {
    for (arguments, expected_message) in [
        ("", "Usage"),
        ("quantise @", "'quantize'"),
        ("run", "<MODEL>"),
        ("run @ --quant nvpf4", "'nvfp4'"),
        ("run @ --isa sse", "portable"),
        ("run @ --raw", "--prompt"),
        ("run @ --json", "--json"),
        ("run @ -p a -f b", "--file"),
        ("run @ -p a --raw --system b", "--system"),
        ("run @ --threads 0", "--threads"),
        ("quantize @", "--output"),
        ("quantize @ -o out --format nf4", "nf3"),
        ("logits @ -o out --ids 1,x", "--ids"),
        ("logits @ -o out --ids=", "--ids"),
        ("eval @ --text a --windows 0", "--windows"),
        ("bench @ --batch 0", "--batch"),
        ("bench @ --repeat 0", "--repeat"),
    ] {
        let output = build_command(arguments, &[&get_fixture_path("mistral-window")]).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2) && message.contains(expected_message),
            "{arguments}: {}: {message}",
            output.status
        );
    }
}

#[test]
fn invalid_settings_are_rejected_before_the_model_is_read() {
    let missing_isa =
        Isa::ALL.into_iter().find(|&isa| Isa::list_available().all(|available| available != isa)).unwrap();
    for (arguments, expected_message) in [
        ("--temperature -1", "temperature must be a number of 0 or more, not -1"),
        ("--top-p NaN", "top_p must be a number from 0 to 1"),
        ("--threads 99999", "threads must be from 1 to"),
        ("--gpu 1", "--gpu needs --device gpu"),
        ("--isa wgmma", "wgmma is not an instruction set of a CPU"),
        ("--device gpu --isa avx2", "avx2 is not an instruction set of a GPU"),
        ("--device gpu --gpu 99", "there is no GPU"),
        (&format!("--isa {missing_isa}"), &format!("this CPU does not support {missing_isa}")),
    ] {
        build_command(&format!("run @ -p Hi {arguments}"), &[&get_fixture_path("absent")])
            .assert_fails_with(expected_message);
    }
}
