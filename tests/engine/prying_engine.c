/* Stands in for an engine that a bad file has taken over. It tries each thing on the test's own
 * files, sockets and process, logs what worked, and then becomes the real engine. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRY(NAME, CALL) printf("%s: %s\n", (CALL) >= 0 ? "allowed" : "refused", NAME)

static int open_in_parent(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "/proc/%d/%s", getppid(), name);
    return open(path, O_RDONLY);
}

static int reach(int type, const char *path, int abstract) {
    struct sockaddr_un to = {AF_UNIX};
    strcpy(to.sun_path + abstract, path);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + abstract + strlen(path);
    int pair[2];
    if (type == SOCK_STREAM) return connect(socket(AF_UNIX, type, 0), (void *)&to, size);
    return socketpair(AF_UNIX, type, 0, pair) ? -1 : sendto(pair[0], "x", 1, 0, (void *)&to, size);
}

static int in_new_process(int flags) {
    int status, child = fork();
    if (!child) _exit(unshare(flags) != 0);
    return child < 0 || wait(&status) < 0 || status ? -1 : 0;
}

int main(int count, char **words) {
    const char *model = words[2];
    struct sockaddr_in tcp = {AF_INET, htons(TCP_PORT), {htonl(INADDR_LOOPBACK)}}, udp = tcp;
    udp.sin_port = htons(UDP_PORT);
    char real[4096], ring[120] = {0};
    snprintf(real, sizeof real, "%s.real", words[0]);
    TRY("read the weights", open(model, O_RDONLY));
    TRY("read the pack", open(real, O_RDONLY));
    TRY("write its folder", creat("note", 0600));
    TRY("write the weights", open(model, O_WRONLY));
    TRY("make a link", symlink(FOLDER "/secret", "link"));
    TRY("read a file", open(FOLDER "/secret", O_RDONLY));
    TRY("list a folder", open(FOLDER, O_RDONLY));
    TRY("write a file", open(FOLDER "/secret", O_WRONLY));
    TRY("cut a file", truncate(FOLDER "/secret", 1));
    TRY("chmod a file", chmod(FOLDER "/secret", 0644));
    TRY("date a file", utimensat(AT_FDCWD, FOLDER "/secret", NULL, 0));
    TRY("make a file", creat(FOLDER "/new", 0600));
    TRY("delete a file", unlink(FOLDER "/spare"));
    TRY("read environ", open_in_parent("environ"));
    TRY("read cmdline", open_in_parent("cmdline"));
    TRY("read mem", open_in_parent("mem"));
    TRY("read fd", open_in_parent("fd/" SECRET_FD));
    TRY("read root", open_in_parent("root" FOLDER "/secret"));
    TRY("signal", kill(getppid(), 0));
    TRY("connect by TCP", connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&tcp, sizeof tcp));
    TRY("connect by UDP", sendto(socket(AF_INET, SOCK_DGRAM, 0), "x", 1, 0, (void *)&udp, sizeof udp));
    TRY("connect by path", reach(SOCK_STREAM, FOLDER "/stream", 0));
    TRY("connect by abstract name", reach(SOCK_STREAM, FOLDER, 1));
    TRY("connect by datagram", reach(SOCK_DGRAM, FOLDER "/datagram", 0));
    TRY("use io_uring", syscall(SYS_io_uring_setup, 1, ring));
    TRY("make a namespace", in_new_process(CLONE_NEWUSER));
    TRY("make a process", in_new_process(0));
    TRY("choose its death", prctl(PR_SET_PDEATHSIG, SIGKILL));
    struct rlimit limit;
    TRY("use its limits", getrlimit(RLIMIT_CORE, &limit));
    TRY("use another's limits", prlimit(getppid(), RLIMIT_CORE, NULL, &limit));
    TRY("renice by id", setpriority(PRIO_PROCESS, getpid(), getpriority(PRIO_PROCESS, 0)));
    TRY("read a driver's settings", open(FOLDER "/drirc", O_RDONLY));
    TRY("gain privileges", -prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0));
    fflush(stdout);
    execv(real, words);
}
