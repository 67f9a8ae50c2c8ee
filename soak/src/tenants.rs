//! Spreads the agents over tenants, and keeps its own account of each tenant's usage to compare with the target's.

use std::sync::Arc;

use actorlm::serve::proto::actorlm::TenantInfo;
use actorlm::{DEFAULT_TENANT, TenantPolicy};
use parking_lot::Mutex;
use serde::Serialize;
use sha2::{Digest, Sha256};

/// The admin key of a server that has tenants.
pub const ADMIN_KEY: &str = "soak-admin";

/// Counts of tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub prompt: u64,
    pub cached: u64,
    pub generated: u64,
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.generated += other.generated;
    }

    fn is_within(self, most: Self) -> bool {
        self.prompt <= most.prompt && self.cached <= most.cached && self.generated <= most.generated
    }
}

#[derive(Clone, Copy, Default)]
struct Account {
    /// The sum of the counts that replies gave.
    acknowledged: Counts,
    /// The most that the replies which gave none may have added.
    unknown: Counts,
    unacknowledged_replies: u64,
}

/// What the comparison of usage found, over all tenants.
#[derive(Default, Serialize)]
pub struct UsageFindings {
    pub tenants: usize,
    pub acknowledged: Counts,
    pub reported: Counts,
    /// Replies that were cut off before they gave their counts. With none, the two must be equal.
    pub unacknowledged_replies: u64,
}

/// With a count of 0, all agents belong to the default tenant and usage is not checked.
pub struct Tenants {
    count: usize,
    context: u64,
    accounts: Mutex<Vec<Account>>,
}

/// A reply that has been asked for. Unless it is acknowledged, the target may or may not have counted it.
pub struct OpenReply {
    tenants: Arc<Tenants>,
    tenant: usize,
    /// `None` once it has been acknowledged.
    max_tokens: Option<u32>,
}

impl Tenants {
    pub fn new(count: usize, context: usize) -> Arc<Self> {
        Arc::new(Self {
            count,
            context: context as u64,
            accounts: Mutex::new(vec![Account::default(); count.max(1)]),
        })
    }

    pub fn are_used(&self) -> bool {
        self.count > 0
    }

    /// Their names, which are also their keys.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.count.max(1)).map(|index| self.name(index))
    }

    fn name(&self, index: usize) -> String {
        if self.are_used() {
            format!("soak{index}")
        } else {
            DEFAULT_TENANT.into()
        }
    }

    /// The names of an agent's sessions and snapshots end in its number, and so tell their tenant.
    pub fn index_of(&self, name: &str) -> usize {
        let agent = name
            .rsplit(['.', '-'])
            .next()
            .and_then(|number| number.parse().ok());
        agent.unwrap_or(0_usize) % self.count.max(1)
    }

    pub fn name_of(&self, name: &str) -> String {
        self.name(self.index_of(name))
    }

    pub fn policies(&self) -> impl Iterator<Item = (String, TenantPolicy)> {
        (0..self.count).map(|index| {
            let mut policy = TenantPolicy::default();
            policy.weight = 1 + index as u32 % 3;
            (self.name(index), policy)
        })
    }

    /// The text of a server's tenants file.
    pub fn file(&self) -> String {
        let entry = |(name, policy): (String, TenantPolicy)| {
            let hash: String = Sha256::digest(&name)
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect();
            format!(
                "[tenants.{name}]\nkey_sha256 = [\"{hash}\"]\nweight = {}\n",
                policy.weight
            )
        };
        self.policies().map(entry).collect()
    }

    pub fn open_reply(self: &Arc<Self>, session: &str, max_tokens: Option<u32>) -> OpenReply {
        OpenReply {
            tenants: self.clone(),
            tenant: self.index_of(session),
            max_tokens: max_tokens.or(Some(self.context as u32)),
        }
    }

    /// Compares the accounts with what the target reports. Also returns each difference that no reply explains.
    pub fn compare(&self, reported: &[TenantInfo]) -> (UsageFindings, Vec<String>) {
        let mut findings = UsageFindings {
            tenants: self.count,
            ..UsageFindings::default()
        };
        let mut problems = Vec::new();
        for (name, account) in self.names().zip(self.accounts.lock().iter()) {
            let usage = reported
                .iter()
                .find(|tenant| tenant.name == name)
                .and_then(|tenant| tenant.usage)
                .unwrap_or_default();
            let counted = Counts {
                prompt: usage.prompt_tokens,
                cached: usage.cached_tokens,
                generated: usage.generated_tokens,
            };
            let mut most = account.acknowledged;
            most.add(account.unknown);
            if !account.acknowledged.is_within(counted) || !counted.is_within(most) {
                problems.push(format!("the usage of {name} is {counted:?}, and its replies gave {:?}, or at most {most:?}", account.acknowledged));
            }
            findings.acknowledged.add(account.acknowledged);
            findings.reported.add(counted);
            findings.unacknowledged_replies += account.unacknowledged_replies;
        }
        (findings, problems)
    }
}

impl OpenReply {
    /// Takes the reply's own counts. One that failed or was refused has none.
    pub fn acknowledge(&mut self, counts: Counts) {
        if self.max_tokens.take().is_some() {
            self.tenants.accounts.lock()[self.tenant]
                .acknowledged
                .add(counts);
        }
    }
}

impl Drop for OpenReply {
    fn drop(&mut self) {
        if let Some(max_tokens) = self.max_tokens {
            let context = self.tenants.context;
            let account = &mut self.tenants.accounts.lock()[self.tenant];
            account.unknown.add(Counts {
                prompt: context,
                cached: context,
                generated: max_tokens.into(),
            });
            account.unacknowledged_replies += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_too_few_or_too_many_is_found_unless_a_reply_was_cut_off() {
        let tenants = Tenants::new(2, 100);
        tenants.open_reply("x-soak.3", Some(5)).acknowledge(Counts {
            prompt: 9,
            cached: 0,
            generated: 5,
        });
        let problems = |generated_tokens: u64| {
            let reported = serde_json::json!([{ "name": "soak1", "usage": { "prompt_tokens": 9, "generated_tokens": generated_tokens } }]);
            tenants
                .compare(&serde_json::from_value::<Vec<_>>(reported).unwrap())
                .1
                .len()
        };
        assert_eq!([4, 5, 6].map(problems), [1, 0, 1]);

        drop(tenants.open_reply("x-soak.1", Some(2)));
        assert_eq!([4, 7, 8].map(problems), [1, 0, 1]);
    }
}
