//! Draws several answers from forks of one conversation, and goes on with the likeliest.
//!
//! `cargo run --release --example best_of_n [MODEL]`

use actorlm::{Completion, Runtime, Sampling, SessionOptions};

const CANDIDATES: u64 = 8;

fn mean_logprob(answer: &Completion) -> f32 {
    answer.pieces.iter().map(|piece| piece.logprob).sum::<f32>() / answer.pieces.len() as f32
}

#[tokio::main]
async fn main() -> Result<(), actorlm::Error> {
    let model = std::env::args()
        .nth(1)
        .unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let runtime = Runtime::builder(model).start().await?;
    let trunk = runtime
        .spawn_with(SessionOptions::default().system("Answer in one sentence."))
        .await?;
    trunk
        .chat(
            "I am going to Oslo in winter.",
            Sampling::greedy().max_tokens(40),
        )
        .await?
        .finish()
        .await?;

    // All are started before any is read, so they share their steps as well as their pages.
    let mut started = Vec::new();
    for seed in 0..CANDIDATES {
        let branch = trunk.fork().await?;
        let sampling = Sampling::with_temperature(0.9).seed(seed).max_tokens(40);
        started.push((branch.chat("What should I pack?", sampling).await?, branch));
    }
    let mut candidates = Vec::new();
    for (reply, branch) in started {
        let answer = reply.finish().await?;
        println!("{:6.2}  {:?}", mean_logprob(&answer), answer.text);
        candidates.push((mean_logprob(&answer), branch));
    }

    // Dropping the other branches closes them.
    let (_, best) = candidates
        .into_iter()
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .expect("there are some");
    let answer = best
        .chat("Why?", Sampling::greedy().max_tokens(40))
        .await?
        .finish()
        .await?;
    println!("Why? {:?}", answer.text);
    Ok(())
}
