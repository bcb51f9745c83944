//! A directory that holds a policy's tables, one file each, for all the processes of a machine.
//!
//! A file's name follows from what its states mean: the rule, the plan, `by`, the algorithm, `adjustable` and the
//! period of adjustable windows. So two versions of a policy share each table on which they agree, and neither
//! disturbs the other's own.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::store::file::{self, Exclusive};
use crate::{Builder, Clock, Error, ErrorKind, Limiter, Quota, StableHasher};

/// A table that holds no key. It gives the directory its secret and its lock.
const CONTROL_FILE: &str = "policy.table";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// The most bytes of a file's name that are there for people to read.
const LABEL_BYTES: usize = 120;

pub(crate) struct Directory {
    path: PathBuf,
    pub(super) control: Limiter<u64, StableHasher>,
    /// Only in a test.
    clock: Option<Clock>,
}

/// The directory while one process opens its tables, and no other can.
pub(crate) struct Visit<'a> {
    directory: &'a Directory,
    /// The numbers of the files that have each stem.
    numbers: HashMap<String, Vec<u64>>,
    _turn: Exclusive,
}

/// The stem and the number of a table's file, which is named `LABEL.HASH.NUMBER.table`.
fn split_name(name: &str) -> Option<(&str, u64)> {
    let (stem, number) = name.strip_suffix(".table")?.rsplit_once('.')?;
    let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_hash(stem.rsplit_once('.')?.1).then_some((stem, number.parse::<u32>().ok()?.into()))
}

fn unusable(path: &Path, why: &std::io::Error) -> Error {
    Error::of(ErrorKind::Storage, format!("the state directory {path:?} cannot be used: {why}"))
}

impl Directory {
    /// Creates the directory if it is missing.
    pub(crate) fn open(path: &Path, clock: Option<Clock>) -> Result<Self, Error> {
        file::ensure_not_url(path)?;
        let created = std::path::absolute(path).and_then(|path| file::create_directory(&path).map(|()| path));
        let path = created.map_err(|why| unusable(path, &why))?;
        let control = Limiter::builder(Quota::per_second(1)).max_keys(1).open(path.join(CONTROL_FILE))?;
        Ok(Self { path, control, clock })
    }

    /// Makes the keys of the tables from the parts of a request.
    pub(crate) fn hasher(&self) -> StableHasher {
        StableHasher::with_secret(self.control.file().description.secret)
    }

    pub(crate) fn visit(&self) -> Result<Visit<'_>, Error> {
        let (turn, mut numbers) = (self.control.file().take_turn()?, HashMap::<_, Vec<_>>::new());
        for (stem, number) in self.names()?.iter().filter_map(|name| split_name(name)) {
            numbers.entry(stem.to_owned()).or_default().push(number);
        }
        Ok(Visit { directory: self, numbers, _turn: turn })
    }

    /// Removes the tables that no process has open. What cannot be removed is left for the next time.
    pub(crate) fn remove_unused(&self) {
        for name in self.names().iter().flatten().filter(|name| split_name(name).is_some()) {
            let _ = file::remove_unused(&self.path.join(name));
        }
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        let entries = fs::read_dir(&self.path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries = entries.map_err(|why| unusable(&self.path, &why))?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }
}

impl Visit<'_> {
    /// Opens the table that `label` and `meaning` name, and leaves it its quota.
    ///
    /// A table can hold only a range of limits, which follows from its first. So there may be several files, of
    /// which this takes one whose first quota `suits`. If there is none, it creates one.
    ///
    /// Processes that ask for the same `quota` must meet in one file, or each file would admit the whole limit.
    /// So their file comes first, even before the one that is `kept` from this process's last version.
    pub(crate) fn table(
        &self,
        label: &[&str],
        meaning: &[String],
        quota: &Quota,
        kept: Option<&Path>,
        builder: impl Fn() -> Builder<u64>,
        suits: impl Fn(Quota) -> bool,
    ) -> Result<Limiter<u64, StableHasher>, Error> {
        let Directory { path, clock, .. } = self.directory;
        let stem = self.stem(label, meaning);
        let path_of = |number: u64| path.join(format!("{stem}.{number}.table"));
        let join = |number: u64| {
            let builder = clock.iter().fold(builder(), |builder, clock| builder.clock(clock.clone()));
            builder.join(&path_of(number))
        };
        let mut numbers = self.numbers.get(&stem).cloned().unwrap_or_default();
        numbers.sort_by_cached_key(|number| {
            let path = path_of(*number);
            // A file that cannot be read comes last, and gives its error if it is reached.
            let users = file::users(&path, quota).unwrap_or_default();
            (users.have_quota, kept == Some(&path), users.exist, users.last_seen, *number)
        });
        for number in numbers.iter().rev() {
            match join(*number) {
                Ok(limiter) if suits(limiter.file().description.first_quota) => return Ok(limiter),
                Err(error) if error.kind() != ErrorKind::OutOfRange => return Err(error),
                _ => {}
            }
        }
        join(numbers.iter().max().map_or(1, |last| last + 1))
    }

    fn stem(&self, label: &[&str], meaning: &[String]) -> String {
        let hasher = self.directory.hasher();
        let parts = label.iter().copied().chain(meaning.iter().map(String::as_str));
        let hash = parts.fold(hasher.start(), |hash, part| hasher.chain(hash, part.as_bytes()));
        let named = label.iter().filter(|part| !part.is_empty());
        let mut label = named.map(|part| utf8_percent_encode(part, ESCAPED).to_string()).collect::<Vec<_>>().join(".");
        label.truncate(LABEL_BYTES);
        format!("{label}.{hash:016x}")
    }
}
