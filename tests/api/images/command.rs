//! Images through `actorlm chat` and `actorlm generate`.

use actorlm::Device;
use serde_json::{Value, json};

use super::{IDEFICS3, look, showing};
use crate::command::{command, run};
use crate::fixtures::{TINY, start};

const WIDE: &str = "tests/fixtures/images/wide.png";

#[test]
fn chat_shows_an_image_with_the_next_turn() {
    let chat = |model, flags: &[&str], lines: &str| {
        let mut chat = command(model, &["chat", "--max-tokens", "12", "--temperature", "0"]);
        run(chat.args(flags), lines.as_bytes())
    };
    let by_flag = chat(IDEFICS3, &["--image", WIDE], "What?\n").stdout();
    assert_eq!(
        chat(IDEFICS3, &[], &format!("/image {WIDE}\nWhat?\n")).stdout(),
        by_flag
    );
    chat(IDEFICS3, &[], "/image absent.png\n").fails(1, &["absent.png"]);
    assert_ne!(chat(IDEFICS3, &[], "What?\n").stdout(), by_flag);
    chat(IDEFICS3, &["--image", "README.md"], "What?\n").fails(1, &["README.md", "PNG"]);
    chat(TINY, &["--image", WIDE], "What?\n").fails(1, &["reads only text"]);
}

#[tokio::test]
async fn generate_takes_messages_as_the_library_serialises_them() {
    let expected = look(&start(IDEFICS3, Device::Cpu).await, showing("wide.png")).await;
    let line = json!({ "messages": [showing("wide.png")], "max_tokens": 8, "temperature": 0, "ignore_eos": true });
    let ran = run(
        &mut command(IDEFICS3, &["generate", "--input", "-"]),
        line.to_string().as_bytes(),
    );
    let output: Value = serde_json::from_str(&ran.stdout()).unwrap();
    assert_eq!(
        output["token_ids"],
        json!(Vec::from_iter(expected.iter().map(|piece| piece.token)))
    );
}
