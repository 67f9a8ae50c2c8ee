//! What is computed again, and what is not, for a model with a recurrent state.

use super::*;

/// Ends each message.
const END: u32 = 999;

async fn start_hybrid(settings: Settings, pages: usize) -> Engine {
    let capacity = simulator::without_sliding_layers(capacity(pages, 2000, 300));
    start_with(settings, with_state(capacity)).await
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(..END)).collect()
}

async fn computed(engine: &Engine) -> usize {
    until_quiet(engine).await.computed_tokens as usize
}

impl Tracked {
    /// Makes `prompt` the history, and starts a reply to it.
    async fn ask(&mut self, prompt: Vec<u32>, max_tokens: usize) -> Reader {
        self.history = prompt.clone();
        let request = Generation {
            end_tokens: vec![END],
            min_tokens: max_tokens,
            ..generation(max_tokens)
        };
        self.claim()
            .generate(Prompt::Replace(prompt, Vec::new()), request, pieces())
            .await
            .unwrap()
    }

    /// The tokens that are computed for the first token of a reply to `prompt`.
    async fn cost_of(&mut self, engine: &Engine, prompt: Vec<u32>) -> usize {
        let before = computed(engine).await;
        let mut reader = self.ask(prompt, 1).await;
        self.read(&mut reader, 2).await.unwrap();
        computed(engine).await - before
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_reader_has_not_taken_is_undone_without_computing_anything() {
    let engine = start_hybrid(settings(), 2000).await;
    for taken in 0..40 {
        let mut session = Tracked::spawn(&engine).await;
        let mut reader = session
            .generate(&text(taken as u64, 50 + taken % 16 * 7), 200)
            .await;
        session.read(&mut reader, 1 + taken).await.unwrap();
        until(&engine, |stats| stats.stalled == 1).await;
        drop(reader);
        let history = session.history.clone();
        assert_eq!(
            session.cost_of(&engine, history).await,
            1,
            "after {taken} tokens"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rejected_draft_costs_only_its_own_tokens() {
    let engine = start_with(
        settings(),
        simulator::with_drafter(with_state(capacity(2000, 0, 4))),
    )
    .await;
    Tracked::spawn(&engine).await.run(&text(1, 50), 300).await;
    let stats = until_quiet(&engine).await;
    let rejected = stats.drafted_tokens - stats.accepted_tokens;
    assert!(rejected > 10 && stats.accepted_tokens > 10, "{stats:?}");
    assert_eq!(stats.computed_tokens, 50 + 299 + rejected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_turn_goes_on_from_before_the_last_reply_though_the_cache_has_been_flushed() {
    for prefix_sharing in [true, false] {
        let engine = start_hybrid(
            Settings {
                prefix_sharing,
                ..settings()
            },
            250,
        )
        .await;
        let mut session = Tracked::spawn(&engine).await;
        let mut prompt = text(0, 60);
        for turn in 1..12 {
            let mut reader = session.ask(prompt.clone(), 70).await;
            session.read(&mut reader, 71).await.unwrap();
            until_quiet(&engine).await;
            tell(&engine, |reply| AdminMessage::Park(session.target(), reply)).await;
            drop(Tracked::with(&engine, &text(100 + turn, 3600)).await);
            until(&engine, |stats| stats.sessions == 1 && stats.kv_bytes == 0).await;

            // The template drops the reply, with the three tokens that opened it.
            prompt.truncate(prompt.len() - 3);
            prompt.extend(text(turn, 37));
            let cost = session.cost_of(&engine, prompt.clone()).await;
            assert!(
                (37..37 + 24).contains(&cost),
                "turn {turn} computed {cost} tokens"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_compute_a_system_prompt_once_whether_they_come_together_or_in_turn() {
    let engine = start_hybrid(settings(), 20_000).await;
    let prompt = |system: u64, user: u64| [text(system, 400), vec![END], text(user, 30)].concat();
    let mut replies = Vec::new();
    for user in 0..256 {
        let mut session = Tracked::spawn(&engine).await;
        replies.push((session.ask(prompt(1000, user), 1).await, session));
    }
    for (reader, session) in &mut replies {
        session.read(reader, 2).await.unwrap();
    }
    assert_eq!(computed(&engine).await, 400 + 256 * 31);

    for (user, expected) in [(0, 431), (1, 31)] {
        assert_eq!(
            Tracked::spawn(&engine)
                .await
                .cost_of(&engine, prompt(1001, user))
                .await,
            expected
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_checkpoint_is_left_where_prompts_part_and_at_a_fork() {
    let engine = start_hybrid(settings(), 2000).await;
    for (ending, expected) in [(1, 420), (2, 420), (3, 100)] {
        let prompt = [text(0, 320), text(ending, 100)].concat();
        assert_eq!(
            Tracked::spawn(&engine).await.cost_of(&engine, prompt).await,
            expected
        );
    }

    let parent = Tracked::with(&engine, &text(4, 101)).await;
    let mut fork = parent.fork().await;
    drop(parent);
    assert_eq!(
        fork.cost_of(&engine, [text(4, 101), text(5, 200)].concat())
            .await,
        201
    );
    assert_eq!(fork.cost_of(&engine, text(4, 110)).await, 110 - 96);
    drop(fork);
    until_empty(&engine).await;
}
