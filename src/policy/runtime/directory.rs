//! A directory that holds a policy's tables, one file each, for all the processes of a machine.
//!
//! A file's name follows from what its states mean: the rule, the plan, `by`, the algorithm, `adjustable` and the
//! period of adjustable windows. So two versions of a policy share each table on which they agree. A file is removed
//! only once nobody uses it and all of its keys have refilled.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::table::Purpose;
use crate::policy::bans::Bans;
use crate::policy::config::Contents;
use crate::policy::matching::By;
use crate::store::file::{self, Exclusive};
use crate::{Builder, Clock, Error, ErrorKind, Limiter, Quota, StableHasher, WhenFull};

/// A table that holds no key. It gives the directory its secret and its lock.
const CONTROL_FILE: &str = "policy.table";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// The most bytes of a file's name that are there for people to read.
const LABEL_BYTES: usize = 120;

type FileLimiter = Limiter<u64, StableHasher>;

pub(crate) struct Directory {
    path: PathBuf,
    /// That of the control file, which a restored backup has too.
    secret: [u64; 8],
    /// Only in a test.
    clock: Option<Clock>,
}

/// The directory while one process opens or removes its tables, and no other can.
pub(crate) struct Visit<'a> {
    directory: &'a Directory,
    pub(super) control: FileLimiter,
    /// The numbers of the files that have each stem.
    numbers: BTreeMap<String, Vec<u64>>,
    /// Removed again when the visit ends, unless they are [kept](Self::keep).
    created: Vec<PathBuf>,
    _lock: Exclusive,
}

/// The stem and the number of a table's file, which is named `LABEL.HASH.NUMBER.table`.
fn split_name(name: &str) -> Option<(&str, u64)> {
    let (stem, number) = name.strip_suffix(".table")?.rsplit_once('.')?;
    let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_hash(stem.rsplit_once('.')?.1).then_some((stem, number.parse::<u32>().ok()?.into()))
}

/// The start of a file's name, from the rule and the plan or that it is for lockouts.
pub(super) fn label(parts: &[&str]) -> String {
    let named = parts.iter().filter(|part| !part.is_empty());
    let mut label = named.map(|part| utf8_percent_encode(part, ESCAPED).to_string()).collect::<Vec<_>>().join(".");
    label.truncate(LABEL_BYTES);
    label
}

impl Purpose {
    pub(super) fn label_parts(&self) -> Vec<&str> {
        let rule = self.rule.as_str();
        match &self.contents {
            Contents::Counts(plan) => vec![rule, plan.as_deref().unwrap_or_default()],
            Contents::Lockouts => vec![rule, "", "lockouts"],
            Contents::Failures(plan) => vec![rule, plan.as_deref().unwrap_or_default(), "failures"],
            Contents::Shares => vec![rule, "", "shares"],
            Contents::Permits => vec![rule, "", "permits"],
        }
    }
}

impl Directory {
    /// Creates the directory if it is missing.
    pub(crate) fn open(path: &Path, clock: Option<Clock>) -> Result<Self, Error> {
        file::ensure_not_url(path)?;
        let mut directory = Self { path: path.into(), secret: [0; 8], clock };
        let created = std::path::absolute(path).and_then(|path| file::create_directory(&path).map(|()| path));
        directory.path = created.map_err(|why| directory.unusable(why))?;
        // In this order, since another process creates the control file before any table.
        let control = directory.path.join(CONTROL_FILE);
        let is_table = |stem, number: &u64| file::first_quota(&directory.path_of(stem, *number)).is_ok();
        let numbers = directory.numbers()?;
        let has_tables = numbers.iter().any(|(stem, numbers)| numbers.iter().any(|number| is_table(stem, number)));
        if has_tables && !control.try_exists().unwrap_or(true) {
            return Err(directory.unusable(format_args!(
                "it has tables, but {CONTROL_FILE} is missing, without which they cannot be read; restore that file \
                 from any backup of this directory, or remove the directory to forget all usage"
            )));
        }
        directory.secret =
            Limiter::<u64>::builder(Quota::per_second(1)).max_keys(1).open(control)?.file().description.secret;
        Ok(directory)
    }

    /// Its file has no number, so it is never removed.
    #[cfg(feature = "tokio")]
    pub(super) fn side_table(&self, name: &str, builder: Builder<[u8]>) -> Result<Limiter<[u8], StableHasher>, Error> {
        let builder = self.clock.iter().fold(builder, |builder, clock| builder.clock(clock.clone()));
        builder.open(self.path.join(format!("{name}.table")))
    }

    /// Makes the keys of the tables from the parts of a request.
    pub(crate) fn hasher(&self) -> StableHasher {
        StableHasher::with_secret(self.secret)
    }

    /// The control file is opened anew, so that a reload follows a backup that has taken the directory's place.
    pub(crate) fn visit(&self) -> Result<Visit<'_>, Error> {
        let control = Limiter::builder(Quota::per_second(1)).max_keys(1).observe(&self.path.join(CONTROL_FILE));
        let lost = "it has been removed or replaced; put it or a backup of it back, or restart to forget all usage";
        let control = match control {
            Ok(control) if control.file().description.secret == self.secret => control,
            Err(error) if self.path.join(CONTROL_FILE).exists() => return Err(error),
            _ => return Err(self.unusable(lost)),
        };
        let lock = control.file().lock_header()?;
        Ok(Visit { directory: self, control, numbers: self.numbers()?, created: Vec::new(), _lock: lock })
    }

    fn numbers(&self) -> Result<BTreeMap<String, Vec<u64>>, Error> {
        let mut numbers = BTreeMap::<_, Vec<_>>::new();
        for entry in fs::read_dir(&self.path).map_err(|why| self.unusable(why))? {
            let name = entry.map_err(|why| self.unusable(why))?.file_name();
            if let Some((stem, number)) = name.to_str().and_then(split_name) {
                numbers.entry(stem.to_owned()).or_default().push(number);
            }
        }
        Ok(numbers)
    }

    fn path_of(&self, stem: &str, number: u64) -> PathBuf {
        self.path.join(format!("{stem}.{number}.table"))
    }

    fn on_clock(&self, builder: Builder<u64>) -> Builder<u64> {
        self.clock.iter().fold(builder, |builder, clock| builder.clock(clock.clone()))
    }

    /// Opens a table whose first quota is `first`, never to change its quota, grow it or evict from it.
    fn observe(&self, path: &Path, first: Quota) -> Result<FileLimiter, Error> {
        let builder = self.on_clock(Limiter::builder(first).max_keys(1).when_full(WhenFull::Deny));
        let limiter = if first.adjustable { builder.adjustable() } else { builder }.observe(path)?;
        limiter.state_warning().inspect(|warning| tracing::warn!("{warning}"));
        Ok(limiter)
    }

    fn unusable(&self, why: impl std::fmt::Display) -> Error {
        Error::of(ErrorKind::Storage, format!("the state directory {:?} cannot be used: {why}", self.path))
    }
}

impl Visit<'_> {
    /// Opens the table for `purpose`, leaves it its quota, and tells whether it had to be created.
    ///
    /// A table can hold only a range of limits, which follows from its first. So there may be several files, of
    /// which this takes one whose first quota `suits`. If there is none, it creates one.
    ///
    /// Processes that ask for the same `quota` must meet in one file, or each file would admit the whole limit.
    /// So their file comes first, even before the one that is `kept` from this process's last version.
    pub(crate) fn table(
        &mut self,
        purpose: &Purpose,
        quota: &Quota,
        kept: Option<&Path>,
        builder: impl Fn() -> Builder<u64>,
        suits: impl Fn(Quota) -> bool,
    ) -> Result<(FileLimiter, bool), Error> {
        let (directory, stem) = (self.directory, self.stem(purpose, quota));
        let join = |number: u64| directory.on_clock(builder()).join(&directory.path_of(&stem, number));
        let mut numbers = self.numbers.get(&stem).cloned().unwrap_or_default();
        numbers.sort_by_cached_key(|number| {
            let path = directory.path_of(&stem, *number);
            // A file that cannot be read comes last, and gives its error if it is reached.
            let users = file::users(&path, quota).unwrap_or_default();
            (users.have_quota, kept == Some(&path), users.exist, users.last_seen, *number)
        });
        for number in numbers.iter().rev() {
            match join(*number) {
                Ok(limiter) if suits(limiter.file().description.first_quota) => return Ok((limiter, false)),
                Err(error) if error.kind() != ErrorKind::OutOfRange => return Err(error),
                _ => {}
            }
        }
        let number = numbers.iter().max().map_or(1, |last| last + 1);
        self.created.push(directory.path_of(&stem, number));
        Ok((join(number)?, true))
    }

    /// Observes the files of `rule` that are for one of `purposes` and are not its `own`, unless they have refilled and
    /// nobody uses them. Each purpose comes with a quota that a file for it could have.
    pub(super) fn others(
        &self,
        rule: &str,
        own: &[&Path],
        purposes: &[(Purpose, Quota)],
    ) -> Result<Vec<(FileLimiter, Purpose)>, Error> {
        let (start, mut found) = (label(&[rule]), Vec::new());
        for (stem, numbers) in self.numbers.range(start.clone()..).take_while(|(stem, _)| stem.starts_with(&start)) {
            let paths = numbers.iter().map(|number| self.directory.path_of(stem, *number));
            for path in paths.filter(|path| !own.contains(&&**path)) {
                // The period of adjustable windows is known only from the file. One that cannot be read gives its error below.
                let first = file::first_quota(&path).ok();
                let is_for = |(purpose, quota): &&(Purpose, Quota)| {
                    let quota = first.as_ref().unwrap_or(quota);
                    quota.algorithm() == purpose.algorithm && self.stem(purpose, quota) == *stem
                };
                let Some((purpose, quota)) = purposes.iter().find(is_for) else { continue };
                let limiter = self.directory.observe(&path, first.unwrap_or(*quota))?;
                if file::has_users(&path) || limiter.keys_in_debt() > 0 {
                    found.push((limiter, purpose.clone()));
                }
            }
        }
        Ok(found)
    }

    pub(super) fn bans(&self) -> Result<std::sync::Arc<Bans>, crate::policy::Error> {
        Bans::in_directory(self.control.clone(), self.directory.clock.clone())
    }

    pub(super) fn keep(&mut self) {
        self.created.clear();
    }

    /// Removes the tables that no process has open and that have refilled. Gives the labels of the others, but for
    /// those that are the policy's `own`. What cannot be read or removed is left for the next time.
    pub(super) fn sweep(&self, own: &BTreeSet<&Path>) -> BTreeSet<String> {
        let mut left = BTreeSet::new();
        for (stem, numbers) in &self.numbers {
            for path in numbers.iter().map(|number| self.directory.path_of(stem, *number)) {
                let Some(first) = (!own.contains(&*path)).then(|| file::first_quota(&path).ok()).flatten() else {
                    continue;
                };
                let has_refilled = |limiter: FileLimiter| limiter.keys_in_debt() == 0;
                if !file::has_users(&path) && self.directory.observe(&path, first).is_ok_and(has_refilled) {
                    let _ = file::remove_unused(&path);
                } else {
                    left.extend(stem.rsplit_once('.').map(|(label, _)| label.to_owned()));
                }
            }
        }
        left
    }

    /// Only the algorithm of `quota` bears on it, and the period of adjustable windows.
    fn stem(&self, purpose: &Purpose, quota: &Quota) -> String {
        let adjustable = !matches!(purpose.contents, Contents::Counts(Some(_)) | Contents::Failures(Some(_)));
        let kind = format!("{}{}", if adjustable { "adjustable " } else { "" }, quota.algorithm());
        let window = quota.window().filter(|_| adjustable).map(|nanos| nanos.to_string());
        let meaning: Vec<_> = purpose.by.iter().map(By::to_string).chain([kind]).chain(window).collect();
        let (hasher, named) = (self.directory.hasher(), purpose.label_parts());
        let parts = named.iter().copied().chain(meaning.iter().map(String::as_str));
        let hash = parts.fold(hasher.start(), |hash, part| hasher.chain(hash, part.as_bytes()));
        format!("{}.{hash:016x}", label(&named))
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        for path in &self.created {
            let _ = fs::remove_file(path);
        }
    }
}
