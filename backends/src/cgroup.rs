//! Reads the memory limits of the process's control group and of the groups above it, as systemd, Slurm
//! and containers set them. sysinfo can do this too, but raises the process's descriptor limit on the way.

use std::fs::read_to_string;
use std::path::Path;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct MemoryLimit {
    pub limit_bytes: u64,
    /// Without the page cache, which the kernel gives back.
    pub used_bytes: u64,
}

/// Where one version of control groups keeps its figures.
struct Version {
    mount: &'static str,
    limit_file: &'static str,
    used_key: &'static str,
}

const VERSION_1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limit_file: "memory.limit_in_bytes",
    used_key: "total_rss ",
};
const VERSION_2: Version = Version {
    mount: "sys/fs/cgroup",
    limit_file: "memory.max",
    used_key: "anon ",
};

/// Every limit that applies to this process. `root` is the root of the file system.
pub(crate) fn memory_limits(root: &Path) -> Vec<MemoryLimit> {
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut limits = Vec::new();
    for line in memberships.lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        let version = match controllers {
            "" => VERSION_2,
            _ if controllers.split(',').any(|name| name == "memory") => VERSION_1,
            _ => continue,
        };
        // A container may have its own group mounted as the root, which the walk upwards reaches too.
        let mount = root.join(version.mount);
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        limits.extend(groups.filter_map(|group| read_limit(&mount.join(group), &version)));
    }
    limits
}

fn read_limit(folder: &Path, version: &Version) -> Option<MemoryLimit> {
    let limit = read_to_string(folder.join(version.limit_file)).ok()?;
    let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let used = stat
        .lines()
        .find_map(|line| line.strip_prefix(version.used_key));
    Some(MemoryLimit {
        limit_bytes: limit.trim().parse().ok()?,
        used_bytes: used.and_then(|used| used.parse().ok()).unwrap_or(0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits_with(files: &[(&str, &str)]) -> Vec<[u64; 2]> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let limits = memory_limits(root.path()).into_iter();
        limits
            .map(|group| [group.limit_bytes, group.used_bytes])
            .collect()
    }

    #[test]
    fn a_limit_is_found_on_the_own_group_on_a_parent_and_on_a_containers_root() {
        let systemd = limits_with(&[
            ("proc/self/cgroup", "0::/a.slice/b.slice/c.service\n"),
            (
                "sys/fs/cgroup/a.slice/b.slice/c.service/memory.max",
                "900\n",
            ),
            ("sys/fs/cgroup/a.slice/b.slice/memory.max", "max\n"),
            ("sys/fs/cgroup/a.slice/memory.max", "700\n"),
            ("sys/fs/cgroup/a.slice/memory.stat", "anon 30\nfile 99\n"),
        ]);
        assert_eq!(systemd, [[900, 0], [700, 30]]);
        let docker = limits_with(&[
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/1f\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 20\n"),
        ]);
        assert_eq!(docker, [[500, 20]]);
        assert_eq!(limits_with(&[]), [[0; 2]; 0]);
    }
}
