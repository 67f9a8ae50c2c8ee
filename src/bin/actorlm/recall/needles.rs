//! Sessions that run together each look for a code hidden in their own prompt.

use std::collections::HashSet;

use actorlm::{Runtime, Sampling};

use crate::{Failure, all};

const FILLER: &str =
    "The river was calm, the market opened on time, and the baker sold all of his bread.\n";
const QUESTION: &str = "\nWhat is the secret code?";
/// How many five-digit codes there are.
pub const CODES: usize = 90_000;
const ANSWER_TOKENS: usize = 32;

/// What the sessions of one context length found.
#[derive(Default, serde::Serialize)]
pub struct Search {
    /// Of the longest prompt.
    pub prompt_tokens: usize,
    pub recalled: usize,
    pub leaked: usize,
    /// In percent.
    missed_depths: Vec<usize>,
    /// Pages held when the answer ends, and how often they go into the KV budget.
    pub kv_bytes_per_session: u64,
    pub sessions_that_fit: u64,
    #[serde(skip)]
    found: Vec<bool>,
}

impl Search {
    pub fn lost_against(&self, exact: &Self) -> usize {
        self.found
            .iter()
            .zip(&exact.found)
            .filter(|&(&own, &exact)| exact && !own)
            .count()
    }
}

/// The stride shares no factor with the number of codes, so no two sessions get the same.
fn code(session: usize) -> String {
    (10_000 + (38_213 + session * 26_723) % CODES).to_string()
}

fn needle(code: &str) -> String {
    format!("The secret code is {code}.\n")
}

/// With no `depths`, the needles are evenly spread.
pub async fn search(
    runtime: &Runtime,
    sessions: usize,
    context: usize,
    depths: &[usize],
) -> Result<Search, Failure> {
    let fixed_tokens = runtime.tokenize(&(needle(&code(0)) + QUESTION))?.len();
    let lines = context.saturating_sub(fixed_tokens) / runtime.tokenize(FILLER)?.len();
    let depth = |index: usize| match depths {
        [] => (2 * index + 1, 2 * sessions),
        _ => (depths[index % depths.len()], 100),
    };
    let answers = (0..sessions).map(|index| {
        let before = (depth(index).0 * lines).div_ceil(depth(index).1);
        let prompt = FILLER.repeat(before)
            + &needle(&code(index))
            + &FILLER.repeat(lines - before)
            + QUESTION;
        let runtime = runtime.clone();
        let sampling = Sampling::greedy().max_tokens(ANSWER_TOKENS);
        async move {
            let session = runtime.spawn().await?;
            let answer = session.chat(prompt, sampling).await?.finish().await?;
            let info = session.info().await?;
            Ok::<_, actorlm::Error>((answer, info.kv_bytes + info.host_bytes))
        }
    });
    let answers = all(answers).await?;

    let codes: HashSet<String> = (0..sessions).map(code).collect();
    let mut search = Search::default();
    for (index, (answer, kv_bytes)) in answers.iter().enumerate() {
        let own = code(index);
        let numbers = || answer.text.split(|c: char| !c.is_ascii_digit());
        let recalled = numbers().any(|number| number == own);
        let percent = 100 * depth(index).0 / depth(index).1;
        if !recalled {
            eprintln!(
                "{percent}% into {} tokens, session {index} was told {own} and answered {:?}",
                answer.prompt_tokens, answer.text
            );
            search.missed_depths.push(percent);
        }
        search.found.push(recalled);
        search.recalled += usize::from(recalled);
        search.leaked +=
            usize::from(numbers().any(|number| number != own && codes.contains(number)));
        search.prompt_tokens = search.prompt_tokens.max(answer.prompt_tokens);
        search.kv_bytes_per_session = search.kv_bytes_per_session.max(*kv_bytes);
    }
    search.sessions_that_fit = runtime
        .admin()
        .stats()
        .await?
        .kv_budget_bytes
        .checked_div(search.kv_bytes_per_session)
        .unwrap_or(0);
    Ok(search)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_needle_that_exact_kv_finds_can_be_lost() {
        let search = |found: [bool; 4]| Search {
            found: found.into(),
            ..Search::default()
        };
        assert_eq!(
            search([true, false, true, false]).lost_against(&search([true, true, false, false])),
            1
        );
    }
}
