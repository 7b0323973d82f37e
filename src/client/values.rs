//! The sizes, times and counts that tune a mount, as a person writes them.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::probe::MOST_QUEUES;
use crate::config::parse_size;

pub const QUEUES: RangeInclusive<i64> = 1..=MOST_QUEUES as i64;
const MOST_READAHEAD: u64 = 1 << 30;
/// The kernel counts seconds in an `int`.
const LONGEST_TIME: Duration = Duration::from_secs(366 * 24 * 3600);
const LONGEST_KEEP_ALIVE: Duration = Duration::from_secs(3600);

pub fn readahead(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&bytes| bytes <= MOST_READAHEAD)
        .ok_or("the limit is 1GiB".into())
}

pub fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().map(Duration::from_secs);
    (seconds.or_else(|| humantime::parse_duration(text).ok()))
        .filter(|time| (Duration::from_secs(1)..=LONGEST_TIME).contains(time))
        .ok_or("expected a time from a second to a year, such as 90s or 10m")
}

pub fn keep_alive(text: &str) -> Result<Duration, &'static str> {
    (time(text).ok())
        .filter(|&time| time <= LONGEST_KEEP_ALIVE)
        .ok_or("expected a time from a second to an hour, such as 15s")
}
