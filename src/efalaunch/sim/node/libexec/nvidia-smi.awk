# The nvidia-smi stand-in. gpus.py describes the files in SIM_STATE.

BEGIN {
    load()
    parse()
    choose()
    if (mode == "query-gpu") query_gpu()
    else if (mode == "query-remapped-rows") query_remapped_rows()
    else if (mode == "query-compute-apps") query_compute_apps()
    else if (mode == "nvlink") nvlink()
    else if (mode == "topo") topo()
    else if (mode == "report") report()
    else if (mode == "list") { for (g = 0; g < gpus; g++) if (g in chosen) print title(g) }
    else if (mode == "version") version()
    else summary()
    exit 0
}

function load(    line, cell, g, n) {
    while ((getline line < (ENVIRON["SIM_STATE"] "/gpus")) > 0) {
        gpus = split(line, cell, "\t") - 2
        unit[cell[1]] = cell[2]
        for (g = 0; g < gpus; g++) value[cell[1], g] = cell[g + 3]
    }
    while ((getline line < (ENVIRON["SIM_STATE"] "/gpu-processes")) > 0 ||
           (getline line < (ENVIRON["SIM_STATE"] "/gpu-visitor")) > 0) {
        split(line, cell, "\t")
        n = ++processes
        pid[n] = cell[1]; program[n] = cell[2]; on[n] = cell[3]
    }
    driver = int(value["driver_version", 0])
    alias["gpu_name"] = "name"; alias["gpu_uuid"] = "uuid"; alias["gpu_serial"] = "serial"
    alias["gpu_bus_id"] = "pci.bus_id"; alias["pcie.link.gen.gpucurrent"] = "pcie.link.gen.current"
}

function refuse(message) {
    print message "\n"
    exit 2
}

function unrecognized(option) {
    print "ERROR: Option " option " is not recognized. Please run 'nvidia-smi -h'.\n"
    exit 255
}

function invalid() {
    refuse("Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.")
}

function parse(    word, count, i, option, setting) {
    count = split(ENVIRON["SIM_ARGUMENTS"], word, " ")
    for (i = 1; i <= count; i++) {
        option = word[i]; setting = ""
        if (match(option, /=/)) {
            setting = substr(option, RSTART + 1); option = substr(option, 1, RSTART - 1)
        } else if (option ~ /^(-i|--id|-d|--display|-lms|--loop-ms|--format|--query-.*)$/) {
            setting = word[++i]
        } else if (option ~ /^(-l|--loop)$/) {
            setting = word[i + 1] ~ /^[0-9]+$/ ? word[++i] : 5
        }
        if (i == 1 && option ~ /^(nvlink|topo)$/) mode = option
        else if (option ~ /^(-i|--id)$/) ids = setting
        else if (mode == "nvlink" && option ~ /^(-s|--status)$/) view = "status"
        else if (mode == "nvlink" && option ~ /^(-e|--errorcounters)$/) view = "errors"
        else if (mode == "topo" && option ~ /^(-m|--matrix)$/) view = "matrix"
        else if (mode ~ /^(nvlink|topo)$/) invalid()
        else if (option ~ /^--query-(gpu|remapped-rows|compute-apps)$/) {
            if (mode) invalid()
            mode = substr(option, 3); fields = split(setting, field, ",")
        }
        else if (option == "--format") format = "," setting ","
        else if (option ~ /^(-q|--query)$/) mode = "report"
        else if (option ~ /^(-d|--display)$/) display = "," toupper(setting) ","
        else if (option ~ /^(-L|--list-gpus)$/) mode = "list"
        else if (option == "--version" && driver >= 550) mode = "version"
        else if (option ~ /^(-l|--loop)$/ && setting + 0 > 0) interval = setting
        else if (option ~ /^(-lms|--loop-ms)$/ && setting + 0 > 0) interval = setting / 1000
        else unrecognized(option)
    }
    if (mode ~ /^(nvlink|topo)$/ && !view) invalid()
    if (mode ~ /^query-/ && !format)
        refuse("\"--format=\" switch is missing. Please run 'nvidia-smi -h' for help.")
    if (format && format !~ /^,((csv|noheader|nounits),)+$/) {
        print "Format modifier is not recognized."
        exit 2
    }
    units = format !~ /,nounits,/
}

function choose(    id, count, i, g, found) {
    count = split(ids, id, ",")
    for (g = 0; g < gpus; g++) {
        for (i = 1; i <= count; i++)
            if (id[i] == g "" || id[i] == value["uuid", g] || id[i] == value["pci.bus_id", g]) {
                chosen[g]; found = 1
            }
        if (!count) chosen[g]
    }
    if (count && !found) { print "No devices were found"; exit 6 }
}

function now(form,    command, text) {
    command = "date -u '+" form "'"
    command | getline text
    close(command)
    return text
}

function title(g) {
    return "GPU " g ": " value["name", g] " (UUID: " value["uuid", g] ")"
}

function unknown(name) {
    refuse("Field \"" name "\" is not a valid field to query.")
}

function define(name, its_unit, text,    g) {
    unit[name] = its_unit
    for (g = 0; g < gpus; g++) value[name, g] = text
}

function header(    i, line, name) {
    for (i = 1; i <= fields; i++) {
        if (field[i] == "timestamp") define("timestamp", "", now("%Y/%m/%d %H:%M:%S.000"))
        name = mode == "query-gpu" ? key[i] : field[i]
        sub(/^clocks_throttle_/, "clocks_event_", name)
        line = line (i > 1 ? ", " : "") name (unit[key[i]] ? " [" unit[key[i]] "]" : "")
    }
    if (format !~ /,noheader,/) print line
}

function row(g,    i, line, text) {
    for (i = 1; i <= fields; i++) {
        text = value[key[i], g]
        if (units && unit[key[i]] && text != "[N/A]") text = text " " unit[key[i]]
        line = line (i > 1 ? ", " : "") text
    }
    print line
}

function query_gpu(    i, g, names, indexes) {
    for (i = 1; i <= fields; i++) {
        key[i] = field[i] in alias ? alias[field[i]] : field[i]
        if (key[i] != "timestamp" && (key[i] ~ /^_/ || !(key[i] in unit))) unknown(field[i])
        names = names (i > 1 ? "," : "") key[i]
    }
    header()
    for (g = 0; g < gpus; g++) {
        if (!(g in chosen)) continue
        if (interval) indexes = indexes " " g
        else row(g)
    }
    if (interval) print "@loop|" interval "|" names "|" indexes "|" units
}

function query_remapped_rows(    i, g) {
    for (i = 1; i <= fields; i++) {
        if (field[i] ~ /^(gpu_(name|uuid|serial|bus_id))$/) key[i] = alias[field[i]]
        else if (field[i] == "timestamp") key[i] = field[i]
        else if (field[i] ~ /^remapped_rows\./ && ("_" field[i]) in unit) key[i] = "_" field[i]
        else unknown(field[i])
    }
    header()
    for (g = 0; g < gpus; g++) {
        for (i = 1; i <= fields && driver <= 550; i++)
            if (value[key[i], g] ~ /^(Yes|No)$/) value[key[i], g] = value[key[i], g] == "Yes"
        if (g in chosen) row(g)
    }
}

function query_compute_apps(    i, n) {
    for (i = 1; i <= fields; i++) {
        if (field[i] ~ /^(gpu_(name|uuid|serial|bus_id))$/) key[i] = alias[field[i]]
        else if (field[i] ~ /^(process_)?name$/) key[i] = "process_name"
        else if (field[i] ~ /^used_(gpu_)?memory$/) key[i] = "memory.used"
        else if (field[i] ~ /^(pid|timestamp)$/) key[i] = field[i]
        else unknown(field[i])
    }
    header()
    for (n = 1; n <= processes; n++) {
        value["pid", on[n]] = pid[n]; value["process_name", on[n]] = program[n]
        if (on[n] in chosen) row(on[n])
    }
}

function nvlink(    g, link, start) {
    for (g = 0; g < gpus; g++) {
        if (!(g in chosen) || (value["_nvlinks", g] == 0 && driver < 590)) continue
        print title(g)
        if (value["_nvlinks", g] == 0) print "Device does not have or support Nvlink"
        for (link = 0; link < value["_nvlinks", g] + 0; link++) {
            start = "\t Link " link ": "
            if (link >= value["_nvlinks_up", g] + 0) {
                if (view == "status") print start "<inactive>"
            } else if (view == "status") print start value["_nvlink_rate", g] " GB/s"
            else if (value["compute_cap", g] + 0 >= 10) blackwell_counters(start)
            else print start "Replay Errors: 0\n" start "Recovery Errors: 0\n" start "CRC Errors: 0\n"
        }
    }
}

# FEC's first bin and the raw errors are large on a healthy link.
function blackwell_counters(start,    name, count, i) {
    count = split("Malformed packet Errors,Buffer overrun Errors,Rx Errors,Rx remote Errors," \
        "Rx General Errors,Local link integrity Errors,Tx discards," \
        "Link recovery successful events,Link recovery failed events," \
        "Total link recovery events,Effective Errors,Symbol Errors", name, ",")
    for (i = 1; i <= count; i++) print start name[i] ": 0"
    print start "Symbol BER: 15e-255\n" start "Raw Errors Lane 0: 82"
    print start "FEC Errors - 0: 36140749276\n"
}

function topo(    g, peer, line, links, cores, numa) {
    for (g = 0; g < gpus; g++) line = line "\tGPU" g
    print "\t\033[4m" substr(line, 2) "\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\033[0m"
    cores = int(value["_vcpus", 0] / 4)
    for (g = 0; g < gpus; g++) {
        line = "GPU" g
        for (peer = 0; peer < gpus; peer++) {
            links = value["_nvlinks_up", g] + 0
            if (value["_nvlinks_up", peer] + 0 < links) links = value["_nvlinks_up", peer] + 0
            if (links && value["_nvswitch", g] == 0 && links < 12) links = 1
            line = line "\t" (peer == g ? " X " : links ? "NV" links : "PHB")
        }
        numa = int(g * 2 / gpus)
        printf "%s\t%d-%d,%d-%d\t%d\t\tN/A\n", line, numa * cores, (numa + 1) * cores - 1, \
            (numa + 2) * cores, (numa + 3) * cores - 1, numa
    }
    print "\nLegend:\n\n  X    = Self"
    print "  NV#  = Connection traversing a bonded set of # NVLinks"
}

function item(depth, label, text) {
    gsub(/[][]/, "", text)
    printf "%-42s: %s\n", substr("            ", 1, depth * 4) label, text
}

function section(name, heading) {
    if (display && !index(display, "," name ",")) return 0
    print "    " heading
    return 1
}

function ecc(heading, scope, g) {
    print "        " heading
    item(3, "SRAM Correctable", 0)
    item(3, "SRAM Uncorrectable", value["ecc.errors.uncorrected." scope ".total", g])
    item(3, "DRAM Correctable", value["ecc.errors.corrected." scope ".total", g])
    item(3, "DRAM Uncorrectable", 0)
}

function report(    g) {
    print "\n==============NVSMI LOG==============\n"
    item(0, "Timestamp", now("%a %b %e %H:%M:%S %Y"))
    item(0, "Driver Version", value["driver_version", 0])
    item(0, "CUDA Version", value["_cuda", 0])
    print ""
    item(0, "Attached GPUs", gpus)
    for (g = 0; g < gpus; g++) {
        if (!(g in chosen)) continue
        print "GPU " value["pci.bus_id", g]
        if (!display) {
            item(1, "Product Name", value["name", g])
            item(1, "Persistence Mode", value["persistence_mode", g])
            item(1, "Serial Number", value["serial", g])
            item(1, "GPU UUID", value["uuid", g])
            item(1, "VBIOS Version", value["vbios_version", g])
        }
        if (section("PERFORMANCE", "Clocks Event Reasons")) {
            item(2, "Idle", value["clocks_throttle_reasons.gpu_idle", g])
            item(2, "HW Slowdown", value["clocks_throttle_reasons.hw_slowdown", g])
            item(3, "HW Thermal Slowdown", value["clocks_throttle_reasons.hw_thermal_slowdown", g])
        }
        if (section("MEMORY", "FB Memory Usage")) {
            item(2, "Total", value["memory.total", g] " MiB")
            item(2, "Used", value["memory.used", g] " MiB")
        }
        if (section("ECC", "ECC Errors")) { ecc("Volatile", "volatile", g); ecc("Aggregate", "aggregate", g) }
        if (section("ROW_REMAPPER", "Remapped Rows")) {
            item(2, "Correctable Error", value["_remapped_rows.correctable", g])
            item(2, "Uncorrectable Error", value["_remapped_rows.uncorrectable", g])
            item(2, "Pending", value["_remapped_rows.pending", g])
            item(2, "Remapping Failure Occurred", value["_remapped_rows.failure", g])
        }
        if (section("TEMPERATURE", "Temperature"))
            item(2, "GPU Current Temp", value["temperature.gpu", g] " C")
        if (section("FABRIC", "Fabric")) {
            item(2, "State", value["_fabric.state", g])
            item(2, "Status", value["_fabric.status", g])
        }
        print ""
    }
}

function version() {
    print "NVIDIA-SMI version  : " value["driver_version", 0]
    match(value["driver_version", 0], /^[0-9]+\.[0-9]+/)
    print "NVML version        : " substr(value["driver_version", 0], 1, RLENGTH)
    print "DRIVER version      : " value["driver_version", 0]
    print "CUDA Version        : " value["_cuda", 0]
}

function rule(edge, fill, joint,    line) {
    line = sprintf("%s%41s%s%24s%s%22s%s", edge, "", joint, "", joint, "", edge)
    gsub(/ /, fill, line)
    print line
}

function summary(    g, n, mig) {
    print now("%a %b %e %H:%M:%S %Y")
    rule("+", "-", "-")
    printf "| NVIDIA-SMI %-22s Driver Version: %-14s CUDA Version: %-8s |\n", \
        value["driver_version", 0], value["driver_version", 0], value["_cuda", 0]
    rule("+", "-", "+")
    print "| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |"
    print "| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |"
    printf "|%41s|%24s|%21s |\n", "", "", "MIG M."
    rule("|", "=", "+")
    for (g = 0; g < gpus; g++) {
        if (!(g in chosen)) continue
        mig = value["mig.mode.current", g]; gsub(/[][]/, "", mig)
        printf "| %3d  %-30.30s On  | %18s Off | %20d |\n", g, value["name", g], \
            value["pci.bus_id", g], value["ecc.errors.uncorrected.volatile.total", g]
        printf "| N/A %4dC    P0 %14dW / %4dW | %7dMiB / %6dMiB | %6d%%      Default |\n", \
            value["temperature.gpu", g], value["power.draw", g], value["power.limit", g], \
            value["memory.used", g], value["memory.total", g], value["utilization.gpu", g]
        printf "|%41s|%24s|%21s |\n", "", "", mig
        rule("+", "-", "+")
    }
    print ""
    rule("+", "-", "-")
    printf "| %-87s |\n", "Processes:"
    printf "|  GPU %13s   Type   %-48s GPU Memory |\n", "PID", "Process name"
    rule("|", "=", "=")
    for (n = 1; n <= processes; n++)
        printf "| %4d %13d      C   %-48.48s %7dMiB |\n", on[n], pid[n], program[n], \
            value["memory.used", on[n]]
    if (!processes) printf "|  %-86s |\n", "No running processes found"
    rule("+", "-", "-")
}
