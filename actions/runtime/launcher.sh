#!/bin/sh
# The start of wrapper.pyz: finds a Python 3.6 or newer for the archive that follows this text.

usable() {
    "$1" -IS -c 'import sys, zlib; sys.exit(sys.version_info < (3, 6))' >/dev/null 2>&1
}

# Python would take longer to run the archive as a program than to import it.
start='import sys; del sys.argv[0]; sys.path.insert(0, sys.argv[0]); import wrapper'

# Two cases need no trial run: the local pool's own Python, and the system's, where only the version is checked.
# The local pool's is a script that does what this first case does.
case $PATH in /.taskworker/wrapper:*)
    [ -x /usr/bin/python3 ] && PATH=${PATH#*:} exec /usr/bin/python3 -ISc "$start" "$0" "$@"
    exec python3 -ISc "$start" "$0" "$@"
esac
case $(command -v python3) in
/usr/bin/python3)
    case $(python3 -V 2>&1) in "Python 3."[6-9].* | "Python 3."[1-9][0-9].*)
        exec python3 -ISc "$start" "$0" "$@"
    esac
esac

for python in python3 python3.14 python3.13 python3.12 python3.11 python3.10 python3.9 python3.8 python3.7 \
    python3.6 /usr/libexec/platform-python; do
    usable "$python" && exec "$python" -ISc "$start" "$0" "$@"
done

# CMS keeps a Python for each system beside its software. Of all that its init.sh sets, we take only the
# library path, and the wrapper puts the job's own back before it runs anything.
try_cms_python() {
    init=$1
    shift
    libraries=$(bash -c '. "$0" >/dev/null 2>&1; echo "$LD_LIBRARY_PATH"' "$init")
    python=${init%/etc/profile.d/init.sh}/bin/python3
    (export LD_LIBRARY_PATH="$libraries" && usable "$python") || return
    export CRAB_JOBS_LIBRARY_PATH="${LD_LIBRARY_PATH+=}${LD_LIBRARY_PATH-}" LD_LIBRARY_PATH="$libraries"
    exec "$python" -ISc "$start" "$0" "$@"
}

machine=$(uname -m)
for software in "${VO_CMS_SW_DIR-}" "${OSG_APP:+$OSG_APP/cmssoft/cms}" "${CVMFS-}" \
    "${CVMFS:+$CVMFS/cms.cern.ch}" /cvmfs/cms.cern.ch; do
    [ -n "$software" ] || continue
    for init in "$software/COMP/${REQUIRED_OS-}_$machine"/external/python3/*/etc/profile.d/init.sh \
        "$software"/COMP/*_"$machine"/external/python3/*/etc/profile.d/init.sh; do
        [ -f "$init" ] && try_cms_python "$init" "$@"
    done
done

message="This node has no Python 3.6 or newer, neither on its PATH nor among CMS's software."
echo "$message" >&2
folder=.
[ $# -lt 5 ] || folder=.crab_wrapper
mkdir -p $folder
printf '{"retry": %d, "exit_code": 10043, "message": "%s"}' "$2" "$message" >"$folder/report.$1.$2.json"
# An empty zip file.
printf 'PK\5\6\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' >"$folder/result.$1.$2.zip"
exit $((10043 % 256))
