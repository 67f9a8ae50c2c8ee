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

/// Allows only 500, 501 and so on. `forced` gives its draft for the tokens from one on, and `before_answer` runs on a thread of its own.
fn counting(
    forced: fn(u32) -> Vec<u32>,
    before_answer: impl Fn(u32) -> Result<(), Error> + Clone + Send + 'static,
) -> GrammarMatcher {
    let mut next = 500;
    let request = move |request: MaskRequest| {
        assert!(
            request
                .tokens
                .iter()
                .copied()
                .eq(next..next + request.tokens.len() as u32)
        );
        next += request.tokens.len() as u32;
        let mut forced = forced(next);
        forced.truncate(request.max_forced);
        let masks = Masks {
            masks: (next..).map(only).take(1 + forced.len()).collect(),
            forced,
            ..Masks::default()
        };
        let before_answer = before_answer.clone();
        std::thread::spawn(move || (request.answer)(before_answer(next).map(|()| masks)));
    };
    GrammarMatcher {
        first_mask: only(500),
        request: Box::new(request),
    }
}

#[tokio::test]
async fn a_grammar_that_is_slow_holds_up_only_its_own_session() {
    for dispatch in [Dispatch::Batched, Dispatch::Serial, Dispatch::Streams] {
        let engine = start(1000, 0, 4).await;
        engine
            .admin(|reply| AdminMessage::SetDispatch(dispatch, reply))
            .await
            .unwrap();
        let mut slow = Tracked::spawn(&engine).await;
        let mut other = Tracked::spawn(&engine).await;
        let (open, gate) = std::sync::mpsc::channel::<()>();
        let gate = std::sync::Arc::new(parking_lot::Mutex::new(gate));
        let waits = move |next| {
            if next == 503 {
                let _ = gate.lock().recv();
            }
            Ok(())
        };
        let mut reader = with_grammar(&mut slow, counting(|_| Vec::new(), waits)).await;
        slow.read(&mut reader, 3).await.unwrap();
        other.run(&[1, 2, 3], 200).await;
        assert_eq!(slow.handle.history(), [7, 500, 501, 502]);
        drop(open);
        slow.read(&mut reader, 100).await.unwrap();
        assert_eq!(slow.history[1..], Vec::from_iter(500..600));
    }
}

#[tokio::test]
async fn forced_tokens_are_drafts_and_wrong_ones_change_nothing() {
    let right: fn(u32) -> Vec<u32> = |next| (next..next + 7).collect();
    let wrong_at_last: fn(u32) -> Vec<u32> = |next| vec![next, next + 1, next + 2, 3];
    let wrong: fn(u32) -> Vec<u32> = |_| vec![1, 2, 3];
    for (forced, accepted) in [(right, 50..100), (wrong_at_last, 30..60), (wrong, 0..1)] {
        let engine = start(1000, 0, 4).await;
        let mut session = Tracked::spawn(&engine).await;
        let mut reader = with_grammar(&mut session, counting(forced, |_| Ok(()))).await;
        session.read(&mut reader, 100).await.unwrap();
        assert_eq!(session.history[1..], Vec::from_iter(500..600));
        drop((reader, session));
        let stats = until_empty(&engine).await;
        assert!(accepted.contains(&stats.accepted_tokens), "{stats:?}");
    }
}

#[tokio::test]
async fn a_grammar_that_fails_undoes_its_generation() {
    let engine = start(1000, 0, 4).await;
    let mut session = Tracked::with(&engine, &[1, 2]).await;
    let failing = counting(|_| Vec::new(), |_| Err(Error::Text("no".into())));
    let mut reader = with_grammar(&mut session, failing).await;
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

#[tokio::test]
async fn scores_see_each_prefix_though_the_pool_is_short_and_the_tokens_are_cached() {
    let engine = start(40, 0, 4).await;
    let tokens = Vec::from_iter(100..300);
    Tracked::with(&engine, &tokens).await;
    let mut other = Tracked::spawn(&engine).await;
    let score = async |kept: usize| {
        let session = match kept {
            0 => Tracked::spawn(&engine).await,
            _ => Tracked::with(&engine, &tokens[..kept]).await,
        };
        let scores = session
            .claim()
            .score(tokens[kept..].to_vec(), 0)
            .await
            .unwrap();
        let windows = simulator::windows("hashes");
        let expected = (kept.max(1)..tokens.len())
            .map(|len| simulator::expected_digest(windows, &tokens[..len]));
        assert!(
            scores.iter().map(|score| score.logits_digest).eq(expected),
            "{kept}"
        );
        assert_eq!(session.handle.history(), tokens[..kept]);
    };
    tokio::join!(score(0), score(1), score(97), other.run(&[1; 100], 150));
    score(199).await;
}
