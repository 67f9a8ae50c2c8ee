//! SmolVLM's real weights, on the device that `ACTORLM_TEST_DEVICE` names. `ACTORLM_TEST_VISION_MODEL` names a folder that has them.

use actorlm::{Activity, Message, Piece};

use super::{picture, reference};
use crate::fixtures::{builder, go_on, greedy, start, unshared, until_quiet};
use crate::published::device;
use crate::reference::assert_as_close;

fn smolvlm() -> String {
    std::env::var("ACTORLM_TEST_VISION_MODEL")
        .unwrap_or("HuggingFaceTB/SmolVLM-256M-Instruct".into())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads 0.5 GB"]
async fn smolvlm_is_as_close_to_float32_as_transformers_bfloat16() {
    let runtime = start(smolvlm(), device()).await;
    assert_as_close(reference::check(&runtime, "smolvlm-256m", usize::MAX).await);
    runtime.shutdown().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads 0.5 GB"]
async fn eight_sessions_that_are_parked_and_evicted_each_read_their_own_number() {
    const KV_BYTES_PER_TOKEN: u64 = 23_040;
    const NUMBERS: [u32; 8] = [17, 42, 58, 93, 264, 371, 605, 829];
    let question = |number: u32| {
        Message::user("What number is written in the picture?")
            .with_image(picture(&format!("numbers/{number}.png")))
    };
    // The device has room for two conversations, and the host for three.
    let roomy = unshared(smolvlm(), device()).await;
    let tokens = roomy.tokenize_chat(question(17)).await.unwrap().len() + 20;
    let each = tokens as u64 * KV_BYTES_PER_TOKEN;
    let crowded = builder(smolvlm(), device())
        .kv_budget(each * 9 / 4)
        .host_budget(3 * each)
        .start()
        .await
        .unwrap();
    // The first token of an answer has no digit.
    let begin = async |number| {
        let session = crowded.spawn().await.unwrap();
        session
            .chat(question(number), greedy(1))
            .await
            .unwrap()
            .finish()
            .await
            .unwrap();
        session
    };
    let sessions = futures_util::future::join_all(NUMBERS.map(begin)).await;
    let mut parked = 0;
    let mut replies = Vec::new();
    for (session, number) in sessions.iter().zip(NUMBERS).rev() {
        parked += usize::from(session.info().await.unwrap().state == Activity::Parked);
        let reply = go_on(session, greedy(12)).await;
        println!("{number}: {:?}", reply.text);
        replies.push((number, reply));
    }
    let stats = until_quiet(&crowded).await;
    assert!(
        parked > 0 && stats.wakes > 0 && stats.evictions > 0,
        "{stats:?}"
    );
    assert_eq!(stats.encoded_images, 8);
    crowded.shutdown().await;

    for (number, reply) in replies {
        let session = roomy.spawn().await.unwrap();
        let alone = session.chat(question(number), greedy(13)).await.unwrap();
        let digests =
            |pieces: &[Piece]| Vec::from_iter(pieces.iter().map(|piece| piece.logits_digest));
        assert_eq!(
            digests(&reply.pieces),
            digests(&alone.finish().await.unwrap().pieces[1..])
        );
        assert!(
            reply.text.contains(&number.to_string()),
            "{number}: {}",
            reply.text
        );
    }
    roomy.shutdown().await;
}
