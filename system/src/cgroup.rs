//! The memory limit of a container.

use std::path::Path;

/// What messages call the limit behind [`memory_room`].
pub const MEMORY_LIMIT: &str = "the container's limit";

/// The RAM that this process's control groups leave it, if any has a limit. Cached files count as room, since the kernel
/// drops them.
pub fn memory_room() -> Option<usize> {
    room_under(Path::new("/sys/fs/cgroup"), &std::fs::read_to_string("/proc/self/cgroup").ok()?)
}

/// The least room under the limits of the listed groups and their ancestors.
fn room_under(root: &Path, groups: &str) -> Option<usize> {
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limits, usage, cached): (_, &[&str], _, _) = match controllers {
            "" => (root.into(), &["memory.max", "memory.high"], "memory.current", ["active_file", "inactive_file"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                let cached = ["total_active_file", "total_inactive_file"];
                (root.join("memory"), &["memory.limit_in_bytes"], "memory.usage_in_bytes", cached)
            }
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |name: &str| std::fs::read_to_string(root.join(group).join(name)).unwrap_or_default();
            let number = |text: &str| text.trim().parse::<usize>().ok();
            let limit = limits.iter().filter_map(|name| number(&read(name))).min()?;
            let stat = read("memory.stat");
            let files = stat.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| cached.contains(name));
            let files: usize = files.filter_map(|(_, bytes)| number(bytes)).sum();
            Some(limit.saturating_sub(number(&read(usage)).unwrap_or(0).saturating_sub(files)))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_sets_the_room_and_cached_files_do_not_count() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        write("pod/app/memory.max", "max\n");
        assert_eq!(room_under(root.path(), "0::/pod/app\n"), None);
        write("pod/memory.max", "1000\n");
        write("pod/memory.current", "900\n");
        write("pod/memory.stat", "anon 200\nactive_file 300\ninactive_file 400\n");
        assert_eq!(room_under(root.path(), "0::/pod/app\n"), Some(800));
        // A container sees its own group at the root, under the host's name for it.
        write("memory/memory.limit_in_bytes", "500\n");
        assert_eq!(room_under(root.path(), "5:cpu:/a\n4:memory:/docker/a\n"), Some(500));
        assert_eq!(room_under(root.path(), ""), None);
    }
}
