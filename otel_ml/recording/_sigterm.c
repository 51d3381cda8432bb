/* A handler of SIGTERM that needs neither the main thread nor the GIL.
 *
 * Python runs its handlers only when the main thread is back in the interpreter. A process that is stuck in
 * C would so outlive a signal that, without us, ends it at once. This handler wakes a thread through a pipe,
 * and sets a timer that ends the process even if no Python code ever runs again.
 */

#include <Python.h>
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

static struct sigaction previous;
static volatile sig_atomic_t pipe_end, patience, owner, dying;
static struct timespec deadline;
/* Python's own handler, if its table has one of ours to call. PyErr_SetInterruptEx can crash without the GIL. */
static void (*volatile pass_on)(int);

/* By system call, because libc's wrappers may allocate. Elsewhere, only the woken thread keeps the time. */
static void signal_again_at_deadline(void) {
#ifdef __linux__
    struct sigevent event;
    struct itimerspec when = {{0, 0}, deadline};
    int timer;
    memset(&event, 0, sizeof event);
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGTERM;
    if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0)
        syscall(SYS_timer_settime, timer, TIMER_ABSTIME, &when, NULL);
#endif
}

static void on_signal(int number) {
    int error = errno;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (getpid() != owner) { /* A child that was forked behind Python's back. */
        sigaction(number, &previous, NULL);
        raise(number);
    } else if (!dying) {
        if (patience) {
            dying = 1;
            deadline = now;
            deadline.tv_sec += patience;
            signal_again_at_deadline();
        }
        ssize_t written = write(pipe_end, patience ? "\2" : "\1", 1);
        (void)written; /* A full pipe has woken the thread already. */
        if (pass_on) pass_on(number);
    } else if (now.tv_sec >= deadline.tv_sec) { /* Not sooner: launchers and schedulers each send their own. */
        signal(number, SIG_DFL);
        kill(owner, number);
    }
    errno = error;
}

static PyObject *arm(PyObject *module, PyObject *args) {
    int descriptor, seconds;
    unsigned long long address;
    struct sigaction action;
    if (!PyArg_ParseTuple(args, "iiK", &descriptor, &seconds, &address)) return NULL;
    pass_on = (void (*)(int))(uintptr_t)address;
    pipe_end = descriptor, patience = seconds, owner = getpid(), dying = 0;
    sigaction(SIGTERM, NULL, &action);
    if (action.sa_handler != on_signal) {
        previous = action;
        action.sa_handler = on_signal;
        action.sa_flags &= SA_RESTART | SA_ONSTACK;
        sigaction(SIGTERM, &action, NULL);
    }
    Py_RETURN_NONE;
}

static PyObject *disarm(PyObject *module, PyObject *unused) {
    struct sigaction action;
    sigaction(SIGTERM, NULL, &action);
    if (action.sa_handler == on_signal) sigaction(SIGTERM, &previous, NULL);
    owner = 0; /* Another library may have put its handler over ours, and pass the signal on. */
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"arm", arm, METH_VARARGS, "Take a pipe to tell, seconds to die after, and a handler to call. 0 is neither."},
    {"disarm", disarm, METH_NOARGS, "Put back the handler that `arm` found."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_sigterm", NULL, -1, methods};

PyMODINIT_FUNC PyInit__sigterm(void) { return PyModule_Create(&definition); }
