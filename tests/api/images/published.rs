//! SmolVLM's real weights, on the device that `ACTORLM_TEST_DEVICE` names. `ACTORLM_TEST_VISION_MODEL` names a folder that has them.

use actorlm::{Activity, Message};

use super::{picture, reference};
use crate::fixtures::{builder, greedy, start, unshared, until_quiet};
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
    const NUMBERS: [u32; 8] = [17, 42, 58, 93, 264, 371, 605, 829];
    let turns = |number: u32| {
        let shown = Message::user("Look at this picture.")
            .with_image(picture(&format!("numbers/{number}.png")));
        [
            (shown, greedy(1)),
            (
                Message::user("What number is written in the picture?"),
                greedy(12),
            ),
        ]
    };
    // A conversation has 25 MiB of KV. The device has room for two of them, and the host for three.
    let crowded = builder(smolvlm(), device())
        .kv_budget(60 << 20)
        .host_budget(80 << 20)
        .start()
        .await
        .unwrap();
    let mut sessions = Vec::new();
    for number in NUMBERS {
        let session = crowded.spawn().await.unwrap();
        let [(shown, sampling), _] = turns(number);
        let reply = session.chat(shown, sampling).await.unwrap();
        sessions.push((session, reply));
    }
    let mut waiting = Vec::new();
    for (session, reply) in sessions {
        reply.finish().await.unwrap();
        waiting.push(session);
    }
    let mut parked = 0;
    let mut replies = Vec::new();
    for (session, number) in waiting.iter().zip(NUMBERS).rev() {
        parked += usize::from(session.info().await.unwrap().state == Activity::Parked);
        let [_, (question, sampling)] = turns(number);
        replies.push((
            number,
            session
                .chat(question, sampling)
                .await
                .unwrap()
                .finish()
                .await
                .unwrap(),
        ));
    }
    let stats = until_quiet(&crowded).await;
    assert!(
        parked > 0 && stats.wakes > 0 && stats.evictions > 0,
        "{stats:?}"
    );
    assert_eq!(stats.encoded_images, 8);
    crowded.shutdown().await;

    let roomy = unshared(smolvlm(), device()).await;
    for (number, reply) in replies {
        let session = roomy.spawn().await.unwrap();
        let mut alone = None;
        for (message, sampling) in turns(number) {
            alone = Some(
                session
                    .chat(message, sampling)
                    .await
                    .unwrap()
                    .finish()
                    .await
                    .unwrap(),
            );
        }
        println!("{number}: {:?}", reply.text);
        assert!(
            reply.text.contains(&number.to_string()),
            "{number}: {}",
            reply.text
        );
        assert_eq!(reply.pieces, alone.unwrap().pieces);
    }
    roomy.shutdown().await;
}
