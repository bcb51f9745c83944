//! Recorded requests, packed: 32 bytes each, and 22 more for what only a policy reads.

use std::net::IpAddr;
use std::num::NonZeroU32;

use anyhow::Result;
use indexmap::IndexSet;
use weirgate::policy;

use super::client::Clients;
use super::memory::{copy, insert, push};
use super::parse::{Request, SECOND, Survey};

/// At least one request, in the order of decision.
pub struct Traffic {
    pub records: Vec<Record>,
    /// Names of the files, by [`Record::file`].
    pub files: Vec<String>,
    pub clients: Clients,
    pub details: Details,
    /// Unreadable lines.
    pub skipped: u64,
    pub survey: Survey,
}

pub struct Record {
    /// Unix microseconds.
    pub time: u64,
    pub cost: u64,
    pub file: u32,
    pub line: u32,
    pub client: u32,
    /// The row in [`Details`], under a policy.
    pub row: u32,
}

impl Traffic {
    pub fn first(&self) -> &Record {
        &self.records[0]
    }

    pub fn last(&self) -> &Record {
        &self.records[self.records.len() - 1]
    }

    /// Whether no time has a fraction of a second.
    pub fn has_whole_seconds(&self) -> bool {
        self.records.iter().all(|record| record.time.is_multiple_of(SECOND))
    }
}

/// What rules match on. Each distinct address and text is kept once.
#[derive(Default)]
pub struct Details {
    rows: Vec<Row>,
    /// Beside the rows, where it needs no padding. Zero is no status.
    statuses: Vec<u16>,
    addresses: IndexSet<IpAddr, ahash::RandomState>,
    texts: IndexSet<Box<[u8]>, ahash::RandomState>,
}

struct Row {
    ip: Option<Id>,
    user: Option<Id>,
    plan: Option<Id>,
    method: Option<Id>,
    path: Option<Id>,
}

/// An index plus one, so that an absent one takes no more room.
#[derive(Clone, Copy)]
struct Id(NonZeroU32);

impl Id {
    fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Details {
    pub fn push(&mut self, request: &Request) -> Result<()> {
        // Rules never read the query, and it would make nearly every path a new text.
        let path = request.path.as_deref().map(|path| {
            let query = memchr::memchr(b'?', path);
            &path[..query.map_or(path.len(), |mark| mark + 1)]
        });
        let row = Row {
            ip: request.ip.map(|ip| insert(&mut self.addresses, ip)).transpose()?.map(Id::new),
            user: self.keep(request.user.as_deref())?,
            plan: self.keep(request.plan.as_deref())?,
            method: self.keep(request.method.as_deref())?,
            path: self.keep(path)?,
        };
        push(&mut self.statuses, request.status.unwrap_or(0))?;
        push(&mut self.rows, row)
    }

    fn keep(&mut self, text: Option<&[u8]>) -> Result<Option<Id>> {
        let Some(text) = text else { return Ok(None) };
        let index = self.texts.get_index_of(text).map_or_else(|| insert(&mut self.texts, copy(text)?), Ok)?;
        Ok(Some(Id::new(index)))
    }

    pub fn status(&self, record: &Record) -> Option<u16> {
        Some(self.statuses[record.row as usize]).filter(|&status| status > 0)
    }

    pub fn without_status(&self) -> u64 {
        self.statuses.iter().filter(|&&status| status == 0).count() as u64
    }

    pub fn has_plans(&self) -> bool {
        self.rows.iter().any(|row| row.plan.is_some())
    }

    pub fn request(&self, record: &Record) -> policy::Request<'_> {
        let row = &self.rows[record.row as usize];
        let text = |id: Option<Id>| id.map_or(&[][..], |id| &self.texts[id.index()]);
        let request = policy::Request::new()
            .user(text(row.user))
            .plan(text(row.plan))
            .method(text(row.method))
            .path(text(row.path))
            .cost(record.cost);
        row.ip.map_or(request, |ip| request.ip(self.addresses[ip.index()]))
    }
}
