//! Random sequences of every operation, against a model that is a list of tokens for each session.

use fastrand::Rng;

use super::simulator::PLAIN;
use super::*;

const DISPATCHES: [Dispatch; 3] = [Dispatch::Batched, Dispatch::Serial, Dispatch::Streams];

/// Often one of a few texts, so that sessions begin alike.
fn tokens(random: &mut Rng) -> Vec<u32> {
    let mut source = if random.bool() {
        Rng::with_seed(random.u64(..3))
    } else {
        random.fork()
    };
    (0..random.usize(1..90))
        .map(|_| source.u32(..PLAIN))
        .collect()
}

async fn generate(session: &mut Tracked, can_see: bool, random: &mut Rng) -> Result<(), Error> {
    session.truncate(random.usize(..400).min(230));
    let mut added = tokens(random);
    if can_see && random.bool() {
        added.truncate(random.usize(..3) * 25);
        added.extend(images::shown(random.u8(..4)));
    }
    session.history.extend(added);
    let (tokens, spans) = images::split(&session.history);
    let mut plain = pieces();
    let stops_at_some_tokens: OutputProcessor<Piece> = Box::new(move |history, sampled, reason| {
        let is_stop = history[history.len() - 1].is_multiple_of(97);
        plain(
            history,
            sampled,
            is_stop.then_some(FinishReason::StopString).or(reason),
        )
    });
    let request = Generation {
        end_tokens: (0..8).collect(),
        grammar: (random.u8(..6) == 0).then(even_tokens),
        ..generation(random.usize(1..130))
    };
    let mut reader = session
        .claim()
        .generate(
            Prompt::Replace(tokens, spans),
            request,
            stops_at_some_tokens,
        )
        .await?;
    session.read(&mut reader, random.usize(..200)).await
}

async fn operate(
    engine: &Engine,
    session: &mut Tracked,
    can_see: bool,
    random: &mut Rng,
) -> Result<Option<SessionHandle>, Error> {
    match random.u8(..12) {
        0 | 1 if session.history.len() < 300 => {
            let added = tokens(random);
            session.claim().append(added.clone()).await?.keep();
            session.history.extend(added);
        }
        2 if session.history.len() < 300 => {
            // Given up after its first poll, or else left unkept.
            let claim = session.claim();
            tokio::select! {
                biased;
                _ = claim.append(tokens(random)) => {}
                () = std::future::ready(()) => {}
            }
        }
        3 => {
            session.truncate(random.usize(..=session.history.len()));
            session.claim().rewind(session.history.len())?.keep();
        }
        4 | 5 => {
            return Ok(Some(
                session
                    .handle
                    .fork(None, false, || Arc::new(()))
                    .await?
                    .establish(),
            ));
        }
        6 => {
            let saved = session.claim().export().await?;
            let loaded = engine.spawn(init(engine, &session.history)).await?;
            if let Some(saved) = saved {
                loaded.import(saved).await?;
            }
            return Ok(Some(loaded.establish()));
        }
        _ => generate(session, can_see, random).await?,
    }
    Ok(None)
}

async fn live(engine: Engine, tenant: &str, can_see: bool, mut random: Rng) {
    let mut sessions = vec![Tracked::spawn_for(&engine, tenant).await];
    for _ in 0..40 {
        let index = random.usize(..sessions.len());
        let session = &mut sessions[index];
        let before = session.history.clone();
        let outcome =
            tokio::time::timeout(PATIENCE, operate(&engine, session, can_see, &mut random)).await;
        let born = outcome
            .expect("the session is stuck")
            .unwrap_or_else(|failure| {
                assert!(
                    matches!(failure, Error::Restarted | Error::Cancelled),
                    "{failure}"
                );
                session.history = before;
                None
            });
        session.assert_history();
        let history = session.history.clone();
        sessions.extend(born.map(|handle| Tracked {
            windows: windows(engine.kv_format()),
            handle,
            history,
        }));
        if sessions.len() > 3 {
            sessions.swap_remove(random.usize(..4));
        }
    }
}

async fn meddle(engine: &Engine, random: &mut Rng) {
    let sessions = engine
        .admin(|reply| AdminMessage::List(SortBy::Id, reply))
        .await
        .unwrap();
    let Some(id) = random.choice(&sessions).map(|session| session.id) else {
        return;
    };
    let choice = random.u8(..24);
    let dispatch = DISPATCHES[random.usize(..3)];
    let priority = random.u32(1..100);
    let rate = random.bool().then_some(20_000.0);
    let outcome = engine.admin(|reply| match choice {
        0 => AdminMessage::Restart(id.into(), reply),
        1 => AdminMessage::Crash(id.into(), reply),
        2 | 3 => AdminMessage::Cancel(id.into(), reply),
        4 => AdminMessage::SetDispatch(dispatch, reply),
        5 => AdminMessage::PauseAll(reply),
        6..10 => AdminMessage::Pause(id.into(), reply),
        10..14 => AdminMessage::SetPriority(id.into(), priority, reply),
        14..16 => AdminMessage::SetTokenRate(id.into(), rate, reply),
        _ => AdminMessage::Park(id.into(), reply),
    });
    if let Err(failure) = outcome.await {
        assert!(
            matches!(
                failure,
                Error::Busy | Error::Closed | Error::UnknownSession(_)
            ),
            "{failure}"
        );
    }
    assert_eq!(
        engine.admin(AdminMessage::Audit).await.unwrap().problems,
        [""; 0]
    );
    tell(engine, AdminMessage::ResumeAll).await;
}

/// `ACTORLM_TEST_SEEDS` runs more.
#[tokio::test(flavor = "multi_thread")]
async fn any_sequence_of_operations_keeps_every_bit_and_ends_with_every_page_free() {
    let seeds = std::env::var("ACTORLM_TEST_SEEDS").map_or(2, |count| count.parse().unwrap());
    let shapes = [
        (45, 0, 12),
        (45, 60, 2),
        (120, 2000, 3),
        (160, 300, 30),
        (2000, 50, 30),
    ];
    for (seed, (pages, host_pages, streams)) in
        (0..2 * seeds * shapes.len() as u64).zip(shapes.into_iter().cycle())
    {
        let mut random = Rng::with_seed(seed);
        let park_after = (seed % 4 == 3).then_some(Duration::from_millis(2));
        let settings = Settings {
            dispatch: Some(DISPATCHES[random.usize(..3)]),
            prefix_sharing: seed % 3 != 2,
            park_after,
            ..settings()
        };
        let capacity = capacity(pages, host_pages, streams);
        let capacity = if seed % 3 == 2 {
            super::simulator::with_drafter(capacity)
        } else {
            capacity
        };
        let can_see = !matches!(seed % 7, 0 | 3);
        let capacity = if can_see {
            images::with_images(capacity, seed % 7 != 2)
        } else {
            capacity
        };
        let slips = (seed % 3 == 1).then_some(4);
        let capacity = if seed % 4 < 2 {
            with_sinks(capacity)
        } else {
            capacity
        };
        let has_state = seed / shapes.len() as u64 % 4 >= 2;
        let capacity = if has_state {
            with_state(Capacity {
                pages: pages + 6,
                ..capacity
            })
        } else {
            capacity
        };
        let engine = start_drafting(settings, capacity, slips).await;
        // In the second round of the shapes, one tenant has most of the sessions and two others compete with it.
        let has_tenants = seed / shapes.len() as u64 % 2 == 1;
        let tenant_of = |index| match index {
            0 if has_tenants => "small",
            1..4 if has_tenants => "medium",
            _ => DEFAULT_TENANT,
        };
        let lives: Vec<_> = (0..12)
            .map(|index| {
                tokio::spawn(live(
                    engine.clone(),
                    tenant_of(index),
                    can_see,
                    random.fork(),
                ))
            })
            .collect();
        // Odd seeds run undisturbed, so that no admin message can make up for a missed wake-up.
        while seed % 2 == 0 && !lives.iter().all(|life| life.is_finished()) {
            meddle(&engine, &mut random).await;
        }
        for life in lives {
            life.await
                .unwrap_or_else(|_| panic!("with the seed {seed}"));
        }
        let stats = until_empty(&engine).await;
        assert!(stats.copied_pages > 0 || host_pages == 0, "{stats:?}");
        assert!(
            stats.parks + stats.evictions > 0 || pages == 2000,
            "{stats:?}"
        );
    }
}

/// A grammar that allows every second token. Some of its masks come late, and some with a draft.
fn even_tokens() -> GrammarMatcher {
    let mask = || vec![0x5555_5555; 32];
    let request = move |request: MaskRequest| {
        let last = *request.tokens.last().unwrap();
        let forced = vec![2; (last as usize % 5).min(request.max_forced)];
        let masks = Masks {
            masks: vec![mask(); 1 + forced.len()],
            forced,
            ..Masks::default()
        };
        match last % 14 {
            0 => drop(std::thread::spawn(move || {
                std::thread::sleep(std::time::Duration::from_millis(3));
                (request.answer)(Ok(masks))
            })),
            _ => (request.answer)(Ok(masks)),
        }
    };
    GrammarMatcher {
        first_mask: mask(),
        request: Box::new(request),
    }
}
