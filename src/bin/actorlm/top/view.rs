//! What `actorlm top` shows, and what each key does to it.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::time::Instant;

use actorlm::serve::proto::actorlm::{SessionInfo, Stats, TenantInfo, TenantSession};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

/// Enough for the widest terminal's graph.
const HISTORY_READINGS: usize = 512;
const PAGE_ROWS: isize = 10;
/// The rates are not updated from readings that are closer together than this, as those would be noise.
const MIN_RATE_SECONDS: f64 = 0.09;

/// Each order's column, and the server's name for it.
const SESSION_ORDERS: [(&str, &str); 6] = [
    ("TOK/S", "tokens_per_second"),
    ("TOKENS", "history_tokens"),
    ("KV", "kv_bytes"),
    ("IDLE", "idle"),
    ("ID", "id"),
    ("STATE", "state"),
];
const TENANT_ORDERS: [&str; 6] = ["TOK/S", "KV", "STORED", "REFUSED", "TENANT", "SESS"];

/// The server's state at one moment.
pub struct Reading {
    pub at: Instant,
    pub stats: Stats,
    pub tenants: Vec<TenantInfo>,
    pub sessions: Vec<TenantSession>,
}

/// An admin call, for a session's id or a tenant's name.
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Pause(u64),
    Resume(u64),
    Cancel(u64),
    Close(u64),
    PauseTenant(String),
    ResumeTenant(String),
    DrainTenant(String),
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pause(id) => write!(f, "Pause session {id}"),
            Self::Resume(id) => write!(f, "Resume session {id}"),
            Self::Cancel(id) => write!(f, "Cancel session {id}"),
            Self::Close(id) => write!(f, "Close session {id}"),
            Self::PauseTenant(name) => write!(f, "Pause tenant {name}"),
            Self::ResumeTenant(name) => write!(f, "Resume tenant {name}"),
            Self::DrainTenant(name) => write!(f, "Drain tenant {name}"),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pane {
    Tenants,
    #[default]
    Sessions,
}

/// Counts per second, between the last two readings.
#[derive(Default)]
pub struct Rates {
    pub generated: f64,
    pub computed: f64,
    pub steps: f64,
}

#[derive(Default)]
pub struct View {
    pub address: String,
    pub stats: Stats,
    pub rates: Rates,
    /// Generated tokens a second, newest first.
    pub history: VecDeque<u64>,
    /// The reading that the next rates are measured from, with each tenant's computed tokens.
    baseline: Option<(Instant, Stats, HashMap<String, u64>)>,
    /// Computed tokens a second, by tenant. Generated ones would show only when their replies end.
    pub tenant_rates: HashMap<String, f64>,
    pub tenants: Vec<TenantInfo>,
    pub sessions: Vec<(String, SessionInfo)>,
    pub pane: Pane,
    /// The selection follows a name or an id, so that a key never hits a row that has just moved under it.
    selected_tenant: Option<String>,
    selected_session: Option<u64>,
    tenant_order: usize,
    session_order: usize,
    pub only_tenant: Option<String>,
    /// It waits for the user to confirm it.
    pub proposed: Option<Action>,
    pub notice: Option<String>,
    /// Why the latest reading failed.
    pub failure: Option<String>,
    pub has_quit: bool,
}

fn step_from(row: Option<usize>, rows: isize, len: usize) -> Option<usize> {
    let last = len.checked_sub(1)?;
    Some(match row {
        Some(row) => row.saturating_add_signed(rows).min(last),
        None if rows == isize::MAX => last,
        None => 0,
    })
}

impl View {
    pub fn new(address: String) -> Self {
        Self {
            address,
            ..Self::default()
        }
    }

    pub fn session_order(&self) -> (&'static str, &'static str) {
        SESSION_ORDERS[self.session_order]
    }

    pub fn tenant_order(&self) -> &'static str {
        TENANT_ORDERS[self.tenant_order]
    }

    pub fn tenant_row(&self) -> Option<usize> {
        self.tenants
            .iter()
            .position(|tenant| Some(&tenant.name) == self.selected_tenant.as_ref())
    }

    pub fn session_row(&self) -> Option<usize> {
        self.sessions
            .iter()
            .position(|(_, session)| Some(session.id) == self.selected_session)
    }

    pub fn show(&mut self, reading: Reading) {
        self.update_rates(&reading);
        self.failure = None;
        self.stats = reading.stats;
        self.tenants = reading.tenants;
        self.sort_tenants();
        self.sessions = reading
            .sessions
            .into_iter()
            .filter_map(|listed| Some((listed.tenant, listed.session?)))
            .collect();
    }

    fn update_rates(&mut self, reading: &Reading) {
        let totals = reading.tenants.iter().map(|tenant| {
            (
                tenant.name.clone(),
                tenant.usage.unwrap_or_default().computed_tokens,
            )
        });
        let totals: HashMap<String, u64> = totals.collect();
        if let Some((since, stats, tenants)) = &self.baseline {
            let seconds = (reading.at - *since).as_secs_f64();
            if seconds < MIN_RATE_SECONDS {
                return;
            }
            // A count goes down when the server restarts.
            let rate = |now: u64, before: u64| now.saturating_sub(before) as f64 / seconds;
            self.rates = Rates {
                generated: rate(reading.stats.sampled_tokens, stats.sampled_tokens),
                computed: rate(reading.stats.computed_tokens, stats.computed_tokens),
                steps: rate(reading.stats.steps, stats.steps),
            };
            let of_tenant = |(name, &now): (&String, &u64)| {
                (
                    name.clone(),
                    rate(now, tenants.get(name).copied().unwrap_or(now)),
                )
            };
            self.tenant_rates = totals.iter().map(of_tenant).collect();
            self.history.push_front(self.rates.generated as u64);
            self.history.truncate(HISTORY_READINGS);
        }
        self.baseline = Some((reading.at, reading.stats.clone(), totals));
    }

    fn sort_tenants(&mut self) {
        let order = self.tenant_order();
        let rates = &self.tenant_rates;
        self.tenants.sort_by_cached_key(|tenant| {
            let figure = match order {
                "TOK/S" => rates.get(&tenant.name).map_or(0, |rate| *rate as u64),
                "KV" => tenant.kv_bytes,
                "STORED" => tenant.stored_bytes,
                "REFUSED" => tenant.refusals,
                "SESS" => tenant.sessions,
                _ => 0,
            };
            (Reverse(figure), tenant.name.clone())
        });
    }

    fn move_selection(&mut self, rows: isize) {
        match self.pane {
            Pane::Tenants => {
                let row = step_from(self.tenant_row(), rows, self.tenants.len());
                self.selected_tenant = row.map(|row| self.tenants[row].name.clone());
            }
            Pane::Sessions => {
                let row = step_from(self.session_row(), rows, self.sessions.len());
                self.selected_session = row.map(|row| self.sessions[row].1.id);
            }
        }
    }

    /// Returns the admin call that a key asks for, if any.
    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.notice = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            self.has_quit = key.code == KeyCode::Char('c');
            return None;
        } else if let Some(action) = self.proposed.take() {
            return matches!(key.code, KeyCode::Char('y' | 'Y')).then_some(action);
        }
        match (key.code, self.pane) {
            (KeyCode::Char('q'), _) => self.has_quit = true,
            (KeyCode::Tab | KeyCode::BackTab, Pane::Tenants) => self.pane = Pane::Sessions,
            (KeyCode::Tab | KeyCode::BackTab, Pane::Sessions) => self.pane = Pane::Tenants,
            (KeyCode::Up | KeyCode::Char('k'), _) => self.move_selection(-1),
            (KeyCode::Down | KeyCode::Char('j'), _) => self.move_selection(1),
            (KeyCode::PageUp, _) => self.move_selection(-PAGE_ROWS),
            (KeyCode::PageDown, _) => self.move_selection(PAGE_ROWS),
            (KeyCode::Home, _) => self.move_selection(isize::MIN),
            (KeyCode::End, _) => self.move_selection(isize::MAX),
            (KeyCode::Char('s'), Pane::Sessions) => {
                self.session_order = (self.session_order + 1) % SESSION_ORDERS.len()
            }
            (KeyCode::Char('s'), Pane::Tenants) => {
                self.tenant_order = (self.tenant_order + 1) % TENANT_ORDERS.len();
                self.sort_tenants();
            }
            (KeyCode::Enter, Pane::Tenants) => self.only_tenant = self.selected_tenant.clone(),
            (KeyCode::Esc, _) => self.only_tenant = None,
            (KeyCode::Char(letter @ ('p' | 'r' | 'c' | 'x')), Pane::Sessions)
            | (KeyCode::Char(letter @ ('p' | 'r' | 'd')), Pane::Tenants) => {
                return self.act(letter);
            }
            _ => {}
        }
        None
    }

    fn act(&mut self, letter: char) -> Option<Action> {
        let session = self.session_row().map(|row| self.sessions[row].1.id);
        let tenant = self.tenant_row().map(|row| self.tenants[row].name.clone());
        let action = match (self.pane, letter) {
            (Pane::Sessions, 'p') => session.map(Action::Pause),
            (Pane::Sessions, 'r') => session.map(Action::Resume),
            (Pane::Sessions, 'c') => session.map(Action::Cancel),
            (Pane::Sessions, _) => session.map(Action::Close),
            (Pane::Tenants, 'p') => tenant.map(Action::PauseTenant),
            (Pane::Tenants, 'r') => tenant.map(Action::ResumeTenant),
            (Pane::Tenants, _) => tenant.map(Action::DrainTenant),
        };
        match action {
            None => self.notice = Some("Select a row first, with the arrow keys".into()),
            Some(Action::Close(_) | Action::DrainTenant(_)) => self.proposed = action,
            Some(_) => return action,
        }
        None
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn reading(at: Instant, sampled_tokens: u64, ids: &[u64]) -> Reading {
        let mut tenant = TenantInfo::default();
        tenant.name = "acme".into();
        let session = |&id| {
            let mut listed = TenantSession::default();
            listed.tenant = "acme".into();
            listed.session = Some(SessionInfo {
                id,
                label: Some("http:a\u{1b}[2J".into()),
                ..Default::default()
            });
            listed
        };
        Reading {
            at,
            stats: Stats {
                sampled_tokens,
                ..Default::default()
            },
            tenants: vec![tenant],
            sessions: ids.iter().map(session).collect(),
        }
    }

    #[test]
    fn a_key_acts_on_the_session_that_was_selected_however_the_rows_move_and_closing_asks_first() {
        let mut view = View::default();
        let press = |view: &mut View, letter| view.press(KeyCode::Char(letter).into());
        view.show(reading(Instant::now(), 0, &[7, 8, 9]));
        assert_eq!(
            [
                press(&mut view, 'p'),
                press(&mut view, 'j'),
                press(&mut view, 'j')
            ],
            [None, None, None]
        );

        view.show(reading(Instant::now(), 0, &[8, 9, 7]));
        assert_eq!(press(&mut view, 'c'), Some(Action::Cancel(8)));
        assert_eq!(
            "xnxy"
                .chars()
                .map(|letter| press(&mut view, letter))
                .collect::<Vec<_>>(),
            [None, None, None, Some(Action::Close(8))]
        );

        view.show(reading(Instant::now(), 0, &[9, 7]));
        assert_eq!(press(&mut view, 'c'), None);
    }
}
