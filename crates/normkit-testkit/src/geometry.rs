//! Which parameter and which statistic each element of a case belongs to.

use normkit::Layout;

use crate::{Case, Operation, Sharing};

/// One element.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Site {
    /// Its place in memory order, without gaps.
    pub index: usize,
    pub row: usize,
    pub column: usize,
    /// Its index over all axes but the channels.
    pub position: usize,
    pub parameter: usize,
    pub statistic: usize,
}

/// The input as a matrix, whose rows are those that a row stride separates.
pub(crate) struct Geometry<'a> {
    case: &'a Case,
    pub rows: usize,
    pub width: usize,
    pub parameters: usize,
    pub statistics: usize,
    /// How many neighbours in a row share a parameter.
    run: usize,
    /// The statistics in one sample.
    groups: usize,
}

impl<'a> Geometry<'a> {
    pub fn of(case: &'a Case) -> Self {
        let shape = &case.shape;
        if case.normalizes_rows() {
            let (leading, trailing) = shape.split_at(shape.len() - case.normalized_axes);
            let (rows, width) = (leading.iter().product(), trailing.iter().product());
            return Self {
                case,
                rows,
                width,
                parameters: width,
                statistics: rows,
                run: 1,
                groups: 1,
            };
        }
        let (batch, channels, space) = (shape[0], shape[1], shape[2..].iter().product::<usize>());
        let (rows, run) = match case.layout {
            Layout::ChannelsFirst => (batch, space),
            Layout::ChannelsLast => (batch * space, 1),
        };
        let groups = if case.operation == Operation::Group { case.groups } else { channels };
        let samples = match &case.offsets {
            _ if !Self::is_per_sample(case) => 1,
            Some(offsets) => offsets.len() - 1,
            None => batch,
        };
        let statistics = if case.over_channels { batch * space } else { samples * groups };
        Self { case, rows, width: channels * run, parameters: channels, statistics, run, groups }
    }

    fn is_per_sample(case: &Case) -> bool {
        matches!(case.operation, Operation::Group | Operation::Instance)
            && case.uses_own_statistics()
    }

    fn sample(&self, row: usize) -> usize {
        match &self.case.offsets {
            _ if self.case.normalizes_rows() => row,
            _ if !Self::is_per_sample(self.case) => 0,
            Some(offsets) => offsets.partition_point(|&start| start <= row) - 1,
            None => row / (self.rows / self.case.shape[0]),
        }
    }

    fn group(&self, parameter: usize) -> usize {
        if self.case.strided_groups {
            parameter % self.groups
        } else {
            parameter / (self.parameters / self.groups)
        }
    }

    /// The rows and the width of a scale, a shift or a gate.
    pub fn size_of(&self, sharing: Sharing) -> [usize; 2] {
        match sharing {
            Sharing::All => [1, self.parameters],
            Sharing::Sample => [self.case.shape[0], self.parameters],
            Sharing::Element => [self.rows, self.width],
        }
    }

    /// The row and the column there that an element reads.
    #[inline]
    pub fn place_in(&self, sharing: Sharing, site: Site) -> [usize; 2] {
        match sharing {
            Sharing::All => [0, site.parameter],
            Sharing::Sample => [site.row / (self.rows / self.case.shape[0]), site.parameter],
            Sharing::Element => [site.row, site.column],
        }
    }

    /// Visits every element in memory order.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(Site)) {
        let groups: Vec<_> = (0..self.parameters).map(|parameter| self.group(parameter)).collect();
        for row in 0..self.rows {
            let first = self.sample(row) * self.groups;
            for (parameter, group) in groups.iter().enumerate() {
                for step in 0..self.run {
                    let column = parameter * self.run + step;
                    let (index, position) = (row * self.width + column, row * self.run + step);
                    let statistic = if self.case.over_channels { position } else { first + group };
                    visit(Site { index, row, column, position, parameter, statistic });
                }
            }
        }
    }
}
