//! Rows that wait for a mask, and sequences that carry a draft.

use super::*;

fn only(token: u32) -> Vec<u32> {
    let mut mask = vec![0; 32];
    mask[token as usize / 32] = 1 << (token % 32);
    mask
}

async fn with_grammar(session: &mut Tracked, grammar: GrammarMatcher) -> Reader {
    session.history.push(7);
    let request = Generation {
        grammar: Some(grammar),
        ..generation(100)
    };
    session
        .claim()
        .generate(Prompt::Append(vec![7]), request, pieces())
        .await
        .unwrap()
}

#[tokio::test]
async fn a_grammar_that_is_slow_holds_up_only_its_own_session() {
    let engine = start(1000, 0, 4).await;
    let mut slow = Tracked::spawn(&engine).await;
    let mut other = Tracked::spawn(&engine).await;
    let (open, gate) = tokio::sync::watch::channel(());
    let counting = move |sampled: Option<u32>| -> MaskFuture {
        let mut gate = gate.clone();
        Box::pin(async move {
            if sampled == Some(502) {
                let _ = gate.changed().await;
            }
            Ok(only(sampled.map_or(500, |token| token + 1)))
        })
    };
    let mut reader = with_grammar(&mut slow, Box::new(counting)).await;
    slow.read(&mut reader, 3).await.unwrap();
    other.run(&[1, 2, 3], 200).await;
    assert_eq!(slow.handle.history(), [7, 500, 501, 502]);
    drop(open);
    slow.read(&mut reader, 100).await.unwrap();
    assert_eq!(slow.history[1..], Vec::from_iter(500..600));
}

#[tokio::test]
async fn a_grammar_that_fails_undoes_its_generation() {
    let engine = start(1000, 0, 4).await;
    let mut session = Tracked::with(&engine, &[1, 2]).await;
    let failing = |sampled: Option<u32>| -> MaskFuture {
        Box::pin(async move { sampled.map_or(Ok(only(9)), |_| Err(Error::Text("no".into()))) })
    };
    let mut reader = with_grammar(&mut session, Box::new(failing)).await;
    assert!(matches!(
        session.read(&mut reader, 5).await,
        Err(Error::Text(_))
    ));
    assert_eq!(session.handle.history(), [1, 2]);
    drop((reader, session));
    until_empty(&engine).await;
}

#[tokio::test]
async fn good_drafts_save_steps_and_bad_ones_are_given_up() {
    for slips in [10, 1] {
        let engine = start_drafting(settings(), capacity(1000, 0, 4), Some(slips)).await;
        Tracked::spawn(&engine).await.run(&[1; 60], 1000).await;
        let stats = until_empty(&engine).await;
        match slips {
            1 => assert!(
                stats.accepted_tokens == 0 && (1..200).contains(&stats.drafted_tokens),
                "{stats:?}"
            ),
            _ => assert!(
                stats.accepted_tokens > 700 && stats.steps + stats.accepted_tokens <= 1003,
                "{stats:?}"
            ),
        }
    }
}

#[tokio::test]
async fn a_failed_allocation_for_biases_fails_only_the_sequence_with_the_most() {
    let engine = start(1000, 0, 4).await;
    let mut modest = Tracked::spawn(&engine).await;
    let mut greedy = Tracked::with(&engine, &[1, 2]).await;
    let biased = |tokens: usize| Generation {
        logit_bias: (0..tokens as u32).map(|token| (token, 0.0)).collect(),
        ..generation(50)
    };
    engine.admin(AdminMessage::PauseAll).await.unwrap();
    let mut readers = Vec::new();
    for (session, biases) in [
        (&mut modest, 1),
        (&mut greedy, simulator::MAX_ADJUSTMENTS + 1),
    ] {
        session.history.push(7);
        let claim = session.claim();
        let reader = claim.generate(Prompt::Append(vec![7]), biased(biases), pieces());
        readers.push(reader.await.unwrap());
    }
    engine.admin(AdminMessage::ResumeAll).await.unwrap();

    modest.read(&mut readers[0], 50).await.unwrap();
    let failure = greedy.read(&mut readers[1], 1).await.unwrap_err();
    assert!(matches!(
        failure,
        Error::Model(actorlm_backends::Error::Memory(_))
    ));
    assert_eq!(greedy.handle.history(), [1, 2]);
    assert_eq!(modest.handle.history_len(), 51);
}
