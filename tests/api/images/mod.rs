//! Images in sessions, on tiny checkpoints that can see.

#[cfg(all(feature = "cli", feature = "hub"))]
mod command;
#[cfg(feature = "hub")]
mod published;
mod reference;
mod refusals;
#[cfg(feature = "state")]
mod stored;

use actorlm::{Device, Dispatch, Image, Message, Piece, Runtime, Session, Speculation};

use crate::fixtures::{builder, greedy, sized, start, unshared, until_quiet};

pub const IDEFICS3: &str = "tests/fixtures/vision-idefics3";
/// A tile's rows attend to each other, and it is longer than the sliding window.
const GEMMA4: &str = "tests/fixtures/vision-gemma4";

pub fn picture(name: &str) -> Image {
    Image::open(format!("tests/fixtures/images/{name}")).unwrap()
}

pub fn showing(name: &str) -> Message {
    Message::user("What is this?").with_image(picture(name))
}

async fn turn(session: &Session, message: Message) -> Vec<Piece> {
    let reply = session.chat(message, greedy(8)).await.unwrap();
    reply.finish().await.unwrap().pieces
}

/// The reply in a new session.
pub async fn look(runtime: &Runtime, message: Message) -> Vec<Piece> {
    turn(&runtime.spawn().await.unwrap(), message).await
}

/// The replies of a conversation about two pictures. `between` comes after each turn.
async fn converse(
    runtime: &Runtime,
    first: &str,
    between: impl AsyncFn(&Session),
) -> Vec<Vec<Piece>> {
    let session = runtime.spawn().await.unwrap();
    let mut replies = Vec::new();
    for message in [
        showing(first),
        showing("small.png"),
        Message::user("And both?"),
    ] {
        replies.push(turn(&session, message).await);
        between(&session).await;
    }
    replies
}

async fn company_cuts_parking_and_restarts_change_no_bit(device: Device) {
    let pictures = &["wide.png", "tall.png", "square.png", "strip.png"][..sized(device, 4, 2)];
    for model in [GEMMA4, IDEFICS3].into_iter().take(sized(device, 2, 1)) {
        let lone = unshared(model, device).await;
        let mut expected = Vec::new();
        for name in pictures {
            expected.push(converse(&lone, name, async |_| ()).await);
        }
        assert_ne!(expected[0][2], expected[1][2]);
        lone.shutdown().await;

        let modes = [
            (Dispatch::Batched, 48),
            (Dispatch::Streams, 100),
            (Dispatch::Serial, 16),
        ];
        for (dispatch, chunk) in modes.into_iter().take(sized(device, 3, 1)) {
            let crowded = builder(model, device)
                .dispatch(dispatch)
                .prefill_chunk(chunk)
                .threads(1)
                .speculate(Speculation::Ngram);
            let runtime = crowded.start().await.unwrap();
            let disturbed = |(index, name): (usize, &&'static str)| {
                let runtime = runtime.clone();
                let name = *name;
                async move {
                    let disturb = async |session: &Session| match index % 2 {
                        0 => runtime.admin().restart(session.id()).await.unwrap(),
                        _ => runtime.admin().park(session.id()).await.unwrap(),
                    };
                    converse(&runtime, name, disturb).await
                }
            };
            let replies =
                futures_util::future::join_all(pictures.iter().enumerate().map(disturbed)).await;
            assert!(replies == expected, "{model} with {dispatch:?}");
            runtime.shutdown().await;
        }
    }
}

on_every_device!(company_cuts_parking_and_restarts_change_no_bit);

#[tokio::test]
async fn equal_images_share_kv_and_others_of_their_size_do_not() {
    let runtime = start(IDEFICS3, Device::Cpu).await;
    let counts = async || {
        let stats = until_quiet(&runtime).await;
        (stats.encoded_images, stats.shared_tokens > 100)
    };
    let first = look(&runtime, showing("numbers/17.png")).await;
    let other = look(&runtime, showing("numbers/42.png")).await;
    assert_ne!(first[0].logits_digest, other[0].logits_digest);
    assert_eq!(counts().await, (2, false));
    assert_eq!(look(&runtime, showing("numbers/17.png")).await, first);
    assert_eq!(counts().await, (2, true));
}

#[tokio::test]
async fn a_fork_and_an_undo_keep_the_images_that_they_should() {
    let runtime = unshared(GEMMA4, Device::Cpu).await;
    let expected = converse(&runtime, "wide.png", async |_| ()).await;
    let session = runtime.spawn().await.unwrap();
    turn(&session, showing("wide.png")).await;
    let fork = session.fork().await.unwrap();
    turn(&session, showing("tall.png")).await;
    assert_eq!(session.undo().await.unwrap()[0], showing("tall.png"));
    for branch in [session, fork] {
        assert_eq!(turn(&branch, showing("small.png")).await, expected[1]);
        let refusal = branch.rewind(30).await.unwrap_err().to_string();
        assert!(refusal.contains("an image lies between"), "{refusal}");
    }
}

#[tokio::test]
async fn a_text_that_spells_an_images_token_stays_text() {
    let runtime = start(IDEFICS3, Device::Cpu).await;
    let placeholder = runtime.tokenize("<image>").unwrap().pop().unwrap();
    let mut counts = Vec::new();
    for text in ["plain", "<image><fake_token_around_image>"] {
        let session = runtime.spawn().await.unwrap();
        let message = Message::user(text).with_image(picture("strip.png"));
        drop(session.chat(message, greedy(1)).await.unwrap());
        counts.push(
            session
                .history()
                .await
                .unwrap()
                .iter()
                .filter(|token| **token >= placeholder)
                .count(),
        );
    }
    assert!(counts[0] == counts[1] && counts[0] > 64, "{counts:?}");
}

#[tokio::test]
async fn a_file_gives_the_bits_of_a_plain_png_with_the_same_pixels() {
    let runtime = start(GEMMA4, Device::Cpu).await;
    for name in [
        "palette-alpha.png",
        "16-bit.png",
        "turned.png",
        "lossless.webp",
        "animated.gif",
    ] {
        let plain = look(&runtime, showing(&format!("shown/{name}.png"))).await;
        assert_eq!(
            look(&runtime, showing(&format!("saved/{name}"))).await,
            plain,
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_summarys_writers_see_every_image_or_the_ends_of_a_message_with_too_many() {
    let numbered = |number: usize| {
        Image::new([picture("small.png").bytes(), &number.to_le_bytes()].concat()).unwrap()
    };
    let turns = (0..40).flat_map(|number| {
        [
            Message::user("q").with_image(numbered(number)),
            Message::assistant("a"),
        ]
    });
    let crowded = (0..25)
        .map(numbered)
        .fold(Message::user("q"), Message::with_image);

    for (messages, seen) in [(Vec::from_iter(turns), 40), (vec![crowded], 12)] {
        let runtime = builder(GEMMA4, Device::Cpu)
            .max_context(1800)
            .start()
            .await
            .unwrap();
        let session = runtime.spawn().await.unwrap();
        session
            .set_overflow(actorlm::Overflow::Truncate)
            .await
            .unwrap();
        session.add_messages(messages).await.unwrap();
        let read = session.compact().await.unwrap().prompt_tokens as u64;
        let encoded = until_quiet(&runtime).await.encoded_images;
        assert!(encoded >= seen && read > 60 * seen, "{encoded}, {read}");
    }
}
