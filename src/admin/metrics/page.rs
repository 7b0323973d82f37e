//! Builds a page in Prometheus's text format, one family of metrics at a time.

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use crate::stats::Histogram;

#[derive(Default)]
pub struct Page(pub String);

/// Things of one kind, such as drives. Each family has a series for every one of them.
pub struct Rows<'a, T> {
    page: &'a mut Page,
    rows: Vec<(Vec<LabelPair>, T)>,
}

pub trait Value {
    fn float(self) -> f64;
}

impl Page {
    /// For families that have one series, with no labels.
    pub fn one<T>(&mut self, row: T) -> Rows<'_, T> {
        self.rows([], [([], row)])
    }

    pub fn rows<T, const N: usize>(
        &mut self,
        names: [&str; N],
        rows: impl IntoIterator<Item = ([String; N], T)>,
    ) -> Rows<'_, T> {
        let pair = |(name, value): (&str, String)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value);
            pair
        };
        let labelled = |(values, row)| (names.into_iter().zip(values).map(pair).collect(), row);
        Rows {
            page: self,
            rows: rows.into_iter().map(labelled).collect(),
        }
    }
}

impl<T: Copy> Rows<'_, T> {
    pub fn counter<V: Value>(self, name: &str, help: &str, value: impl Fn(T) -> V) -> Self {
        self.family(name, help, MetricType::COUNTER, |row, metric| {
            let mut counter = proto::Counter::default();
            counter.set_value(value(row).float());
            metric.set_counter(counter);
        })
    }

    pub fn gauge<V: Value>(self, name: &str, help: &str, value: impl Fn(T) -> V) -> Self {
        self.family(name, help, MetricType::GAUGE, |row, metric| {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value(row).float());
            metric.set_gauge(gauge);
        })
    }

    fn family(
        self,
        name: &str,
        help: &str,
        kind: MetricType,
        fill: impl Fn(T, &mut Metric),
    ) -> Self {
        let series = self.rows.iter().map(|(labels, row)| {
            let mut metric = Metric::from_label(labels.clone());
            fill(*row, &mut metric);
            metric
        });
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(series.collect());
        // It refuses only a family with no series, which has no place on the page.
        let _ = TextEncoder.encode_utf8(&[family], &mut self.page.0);
        self
    }
}

impl Rows<'_, &Histogram> {
    pub fn histogram(self, name: &str, help: &str) {
        self.family(name, help, MetricType::HISTOGRAM, |ours, metric| {
            let mut below = 0;
            let buckets = ours.bounds.iter().zip(&ours.counts).map(|(bound, count)| {
                below += count;
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(*bound);
                bucket.set_cumulative_count(below);
                bucket
            });
            let mut histogram = proto::Histogram::default();
            histogram.set_bucket(buckets.collect());
            histogram.set_sample_count(ours.count());
            histogram.set_sample_sum(ours.sum);
            metric.set_histogram(histogram);
        });
    }
}

macro_rules! values {
    ($($kind:ty),*) => {
        $(impl Value for $kind {
            fn float(self) -> f64 {
                self as f64
            }
        })*
    };
}
values!(u8, i32, u64, usize, f64);

impl Value for bool {
    fn float(self) -> f64 {
        self.into()
    }
}
