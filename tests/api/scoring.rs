//! Scores have the bits of generation.

use actorlm::{Device, Dispatch, Error};

use crate::fixtures::{TINY, builder, complete, greedy, sized, tiny, tokens};

async fn scores_have_the_bits_of_generation(device: Device) {
    for model in [TINY, "tests/fixtures/tiny-gemma4-moe"] {
        let runtime = builder(model, device).start().await.unwrap();
        let prompt = tokens(1, 37);
        // On CUDA, the output layer then takes several slices.
        let sampling = greedy(sized(device, 1100, 70))
            .temperature(1.0)
            .seed(5)
            .top_logprobs(3);
        let reply = complete(&runtime, &prompt, sampling).await;
        let expected = Vec::from_iter(reply.pieces.iter().map(|piece| {
            (
                piece.token,
                Some(piece.logprob),
                &piece.top_logprobs,
                piece.logits_digest,
            )
        }));
        let whole = [prompt.clone(), reply.tokens()].concat();
        for dispatch in [Dispatch::Batched, Dispatch::Streams] {
            runtime.admin().set_dispatch(dispatch).await.unwrap();
            let empty = runtime.spawn().await.unwrap();
            let prompted = runtime.spawn().await.unwrap();
            prompted.append(&prompt).await.unwrap();
            let (all, continued, _) = tokio::join!(
                empty.score_with_top(&whole, 3),
                prompted.score_with_top(reply.tokens(), 3),
                complete(&runtime, tokens(2, 9), greedy(20)),
            );
            let all = all.unwrap();
            assert_eq!((all[0].token, all[0].logprob), (prompt[0], None));
            assert_eq!(all[prompt.len()..], continued.unwrap());
            let scored = all[prompt.len()..].iter().map(|score| {
                (
                    score.token,
                    score.logprob,
                    &score.top_logprobs,
                    score.logits_digest,
                )
            });
            assert_eq!(Vec::from_iter(scored), expected);
            assert_eq!(prompted.history().await.unwrap(), prompt);
        }
    }
}

on_every_device!(scores_have_the_bits_of_generation);

#[tokio::test]
async fn what_cannot_be_scored_is_refused_and_one_token_has_no_score() {
    let runtime = tiny().await;
    let session = runtime.spawn().await.unwrap();
    assert_eq!(session.score([7]).await.unwrap()[0].logprob, None);
    assert!(matches!(session.score("").await, Err(Error::EmptyPrompt)));
    assert!(matches!(
        session.score([5, 9999]).await,
        Err(Error::UnknownToken { .. })
    ));
    assert!(matches!(
        session.score_with_top([5, 6], 21).await,
        Err(Error::InvalidValue { .. })
    ));
    let too_long = tokens(1, runtime.max_context() + 1);
    assert!(matches!(
        session.score(too_long).await,
        Err(Error::ContextOverflow { .. })
    ));
    assert_eq!(session.history().await.unwrap(), [0; 0]);
}
