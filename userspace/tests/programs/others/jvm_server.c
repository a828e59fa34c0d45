/* A server that embeds a JVM to run App.main, and shuts down on SIGQUIT. */
#include "../work.h"
#include <jni.h>
#include <signal.h>

static void shut_down(int number) { _exit(number); }

int main(void)
{
    JavaVMOption options[] = { { .optionString = "-Djava.class.path=." } };
    JavaVMInitArgs arguments = { JNI_VERSION_1_8, 1, options, JNI_FALSE };
    JavaVM *vm;
    JNIEnv *env;
    CHECK(JNI_CreateJavaVM(&vm, (void **)&env, &arguments) == JNI_OK);
    signal(SIGQUIT, shut_down);
    jclass app = (*env)->FindClass(env, "App");
    jmethodID run = (*env)->GetStaticMethodID(env, app, "main", "([Ljava/lang/String;)V");
    (*env)->CallStaticVoidMethod(env, app, run, NULL);
}
