//! The table of open sessions, loaded and stored, by id and by each tenant's labels.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use ractor::{ActorId, ActorRef};

use super::stored::{StoredSessions, Unloaded};
use crate::protocol::{Answer, SessionMessage, SessionRecord};
use crate::tenant::{DEFAULT_TENANT_ID, TenantId};
use crate::{Error, ReplyTo, SessionId, StoredName, StoredSession, Target, Tenant};

pub(super) struct LoadedSession {
    pub record: Arc<SessionRecord>,
    /// `None` while it waits to be restarted.
    pub actor: Option<ActorRef<SessionMessage>>,
    pub started: Instant,
    pub consecutive_deaths: u32,
    /// The admins who wait for its restart, and the one who waits for its end.
    pub restarters: Vec<ReplyTo<()>>,
    pub closer: Option<ReplyTo<usize>>,
    /// When the last handle on a labelled session was dropped, if it has none now.
    released_at: Option<Instant>,
}

impl Drop for LoadedSession {
    fn drop(&mut self) {
        self.record.end(Error::ShutDown);
    }
}

/// An open session.
pub(super) enum Entry {
    Loaded(Arc<SessionRecord>),
    /// Its history is only in the store.
    Stored(SessionId),
}

impl Entry {
    pub fn id(&self) -> SessionId {
        match self {
            Self::Loaded(record) => record.id,
            Self::Stored(id) => *id,
        }
    }
}

/// One tenant's open sessions.
struct TenantSessions {
    tenant: Arc<Tenant>,
    /// Loaded and stored ones.
    open: BTreeSet<SessionId>,
    labels: HashMap<String, SessionId>,
    /// Labelled sessions without a handle, in the order of their release: the permanent ones, then the evictable.
    released: [BTreeSet<(Instant, SessionId)>; 2],
    /// The evictable ones that are only in the store, least recently used first.
    stored_evictable: BTreeSet<(SystemTime, SessionId)>,
}

#[derive(Default)]
pub(super) struct SessionTable {
    /// The sessions in memory. A closed one stays until its actor has stopped.
    pub all: HashMap<SessionId, LoadedSession>,
    pub stored: StoredSessions,
    by_tenant: HashMap<TenantId, TenantSessions>,
    pub actors: HashMap<ActorId, SessionId>,

    /// Those who wait for an evicted session's actor to stop.
    pub evictions: HashMap<ActorId, Answer<bool>>,
    /// How many open sessions are in memory.
    pub loaded: usize,
    pub last_id: u64,
}

impl SessionTable {
    pub fn with_stored(stored: Vec<StoredSession>) -> Self {
        let mut sessions = Self::default();
        for session in stored {
            sessions.last_id = sessions.last_id.max(session.id.0);
            let StoredName { tenant, label } = &session.name;
            tenant.resize_stored_session(session.is_evictable, 0, session.bytes);
            sessions.add_name(tenant, Some(label), session.id);
            sessions.insert_stored(Unloaded {
                session,
                is_paused: false,
            });
        }
        sessions
    }

    fn of_tenant(&mut self, tenant: &Arc<Tenant>) -> &mut TenantSessions {
        self.by_tenant
            .entry(tenant.id)
            .or_insert_with(|| TenantSessions {
                tenant: tenant.clone(),
                open: BTreeSet::new(),
                labels: HashMap::new(),
                released: Default::default(),
                stored_evictable: BTreeSet::new(),
            })
    }

    fn add_name(&mut self, tenant: &Arc<Tenant>, label: Option<&String>, id: SessionId) {
        let own = self.of_tenant(tenant);
        own.open.insert(id);
        own.labels.extend(label.map(|label| (label.clone(), id)));
    }

    /// Frees a closed session's label, and its place among its tenant's sessions.
    pub fn remove_name(&mut self, tenant: &Arc<Tenant>, label: Option<&String>, id: SessionId) {
        let own = self.of_tenant(tenant);
        own.open.remove(&id);
        if let Some(label) = label {
            own.labels.remove(label);
        }
    }

    pub fn count_of(&self, tenant: &Tenant) -> usize {
        self.by_tenant
            .get(&tenant.id)
            .map_or(0, |own| own.open.len())
    }

    pub fn ids_of(&self, tenant: &Tenant) -> Vec<SessionId> {
        self.by_tenant
            .get(&tenant.id)
            .map_or(Vec::new(), |own| own.open.iter().copied().collect())
    }

    pub fn id_of(&self, tenant: TenantId, label: &str) -> Result<SessionId, Error> {
        let id = self
            .by_tenant
            .get(&tenant)
            .and_then(|own| own.labels.get(label));
        id.copied()
            .ok_or_else(|| Error::UnknownSession(label.into()))
    }

    /// A label is the default tenant's.
    pub fn find(&self, target: Target) -> Result<Entry, Error> {
        let id = match &target {
            Target::Id(id) => Some(*id),
            Target::Label(label) => self.id_of(DEFAULT_TENANT_ID, label).ok(),
        };
        let session = id.and_then(|id| match self.all.get(&id) {
            Some(LoadedSession { record, .. }) => {
                let is_open = record.check_open().is_ok();
                is_open.then(|| Entry::Loaded(record.clone()))
            }
            None => self.stored.get(id).map(|_| Entry::Stored(id)),
        });
        session.ok_or(Error::UnknownSession(target))
    }

    /// Adds a session that has no actor yet.
    pub fn insert(&mut self, record: Arc<SessionRecord>) {
        self.loaded += 1;
        self.add_name(&record.tenant, record.label.as_ref(), record.id);
        let session = LoadedSession {
            record: record.clone(),
            actor: None,
            started: Instant::now(),
            consecutive_deaths: 0,
            restarters: Vec::new(),
            closer: None,
            released_at: None,
        };
        self.all.insert(record.id, session);
    }

    /// Replaces a session in memory by its summary. The caller stops its actor, whose end is then ignored.
    pub fn unload(&mut self, unloaded: Unloaded) {
        let id = unloaded.session.id;
        self.set_released(id, None);
        let session = self.all.remove(&id).expect("it is loaded");
        if let Some(actor) = &session.actor {
            self.actors.remove(&actor.get_id());
        }
        self.loaded -= 1;
        self.insert_stored(unloaded);
    }

    fn insert_stored(&mut self, unloaded: Unloaded) {
        let session = &unloaded.session;
        if session.is_evictable {
            self.of_tenant(&session.name.tenant)
                .stored_evictable
                .insert((session.last_used, session.id));
        }
        self.stored.insert(unloaded);
    }

    pub fn remove_stored(&mut self, id: SessionId) -> Option<Unloaded> {
        let unloaded = self.stored.remove(id)?;
        let session = &unloaded.session;
        self.of_tenant(&session.name.tenant)
            .stored_evictable
            .remove(&(session.last_used, id));
        Some(unloaded)
    }

    pub fn set_released(&mut self, id: SessionId, at: Option<Instant>) {
        let session = self.all.get_mut(&id).expect("it is loaded");
        let own = self
            .by_tenant
            .get_mut(&session.record.tenant.id)
            .expect("it has a session");
        let released = &mut own.released[usize::from(session.record.is_evictable)];
        if let Some(before) = std::mem::replace(&mut session.released_at, at) {
            released.remove(&(before, id));
        }
        if let Some(at) = at {
            released.insert((at, id));
        }
    }

    /// The session that `pick` finds, of one tenant, or else of that with the most sessions for its weight.
    fn pick<T>(
        &self,
        tenant: Option<&Tenant>,
        pick: impl Fn(&TenantSessions) -> Option<T>,
    ) -> Option<T> {
        if let Some(tenant) = tenant {
            return pick(self.by_tenant.get(&tenant.id)?);
        }
        let found = self.by_tenant.values().filter_map(|own| {
            let share = ((own.open.len() as u64) << 16) / u64::from(own.tenant.weight());
            Some((share, pick(own)?))
        });
        found
            .max_by_key(|(share, _)| *share)
            .map(|(_, picked)| picked)
    }

    /// The loaded session that should give way first. One that is being restarted is passed over.
    pub fn least_recently_released(
        &self,
        tenant: Option<&Tenant>,
        is_evictable: bool,
    ) -> Option<(Arc<SessionRecord>, ActorRef<SessionMessage>)> {
        let (record, actor) = self.pick(tenant, |own| {
            own.released[usize::from(is_evictable)]
                .iter()
                .find_map(|(_, id)| {
                    let session = &self.all[id];
                    let actor = session
                        .actor
                        .as_ref()
                        .filter(|_| session.restarters.is_empty())?;
                    Some((&session.record, actor))
                })
        })?;
        Some((record.clone(), actor.clone()))
    }

    /// The evictable session in the store that should give way first.
    pub fn least_recently_stored(&self, tenant: Option<&Tenant>) -> Option<SessionId> {
        self.pick(tenant, |own| {
            own.stored_evictable.first().map(|(_, id)| *id)
        })
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<SessionRecord>> {
        self.all
            .values()
            .map(|session| &session.record)
            .filter(|record| record.check_open().is_ok())
    }

    pub fn loaded_mut(&mut self, id: SessionId) -> &mut LoadedSession {
        self.all.get_mut(&id).expect("it is loaded")
    }

    /// Ends a session's actor by calling `kill`, and replies when the next one runs.
    pub fn restart(
        &mut self,
        id: SessionId,
        reply: ReplyTo<()>,
        kill: fn(&ActorRef<SessionMessage>),
    ) {
        let session = self.loaded_mut(id);
        session.restarters.retain(|reply| !reply.is_closed());
        session.restarters.push(reply);
        if let Some(actor) = &session.actor {
            kill(actor);
        }
    }
}
